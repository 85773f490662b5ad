description: An example training script, with TRL's GRPOTrainer; it takes two steps on each rollout
script: >
  scripts/train_grpo.py --model {model} --zero {zero}
  --output_dir {scratch} --bf16 {bf16} --fp16 {fp16} --learning_rate 1e-3
  --per_device_train_batch_size 4 --gradient_accumulation_steps 2
  --num_generations 4 --num_iterations 2 --max_completion_length 12 --temperature 0.8 --beta 0.04
