model: Qwen/Qwen2.5-0.5B-Instruct
dataset: chats.jsonl
system: Add.
max_length: 192
output_dir: output
report_to: none
gradient_accumulation_steps: 2
dataloader_num_workers: 0
learning_rate: 1.0e-3
num_train_epochs: 8
fp16: false # it would otherwise autocast an fp32 model to fp16
