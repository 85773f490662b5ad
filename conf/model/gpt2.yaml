description: A miniature GPT-2, with learned positions and a tied head
config:
  model_type: gpt2
  n_layer: 4
  n_embd: 64
  n_head: 8
  n_inner: 96
  n_positions: 2048
  vocab_size: 257
  bos_token_id: 0
  eos_token_id: 0
