model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
output_dir: out
learning_rate: 1.0e-3
gradient_accumulation_steps: 2
num_train_epochs: 8
dataset_name: pairs
per_device_train_batch_size: 2
