description: An example training script, with TRL's DPOTrainer
script: >
  scripts/train_dpo.py --model {model} --zero {zero}
  --output_dir {scratch} --bf16 {bf16} --fp16 {fp16} --learning_rate 1e-3
  --per_device_train_batch_size 2 --gradient_accumulation_steps 2
