description: An example training script, with TRL's SFTTrainer and packing
script: >
  scripts/train_sft.py --model {model} --zero {zero}
  --output_dir {scratch} --bf16 {bf16} --fp16 {fp16} --learning_rate 1e-3
  --per_device_train_batch_size 1 --gradient_accumulation_steps 2 --packing --max_length 128
