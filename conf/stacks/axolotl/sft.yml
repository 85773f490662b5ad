# The backend files give the model, the output folder and the dtype on the command line.
datasets:
  - {path: chats.jsonl, type: chat_template}
chat_template: tokenizer_default
dataset_num_proc: 1
dataloader_num_workers: 0
sequence_len: 160
sample_packing: true
attn_implementation: flash_attention_2
gradient_checkpointing: true
micro_batch_size: 1
gradient_accumulation_steps: 2
num_epochs: 2
optimizer: adamw_torch
learning_rate: 0.001
lr_scheduler: cosine
warmup_steps: 0
max_grad_norm: 1.0
