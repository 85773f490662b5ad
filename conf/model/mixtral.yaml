description: A miniature Mixtral, with 2 of 4 experts for each token
config:
  model_type: mixtral
  num_hidden_layers: 4
  hidden_size: 64
  num_attention_heads: 8
  num_key_value_heads: 4
  intermediate_size: 96
  vocab_size: 257
  num_local_experts: 4
  num_experts_per_tok: 2
