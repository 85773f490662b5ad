description: An example training script, with transformers' Trainer, that saves and resumes
script: >
  scripts/train_trainer.py --model {model} --zero {zero}
  --output_dir {scratch} --bf16 {bf16} --fp16 {fp16} --learning_rate 1e-3
  --per_device_train_batch_size 4 --gradient_accumulation_steps 2 --warmup_steps 1 --save_steps 2
resume_with: --resume_from_checkpoint checkpoint-2
