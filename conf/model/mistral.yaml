description: A miniature Mistral, with a sliding window
config:
  model_type: mistral
  num_hidden_layers: 4
  hidden_size: 64
  num_attention_heads: 8
  num_key_value_heads: 4
  intermediate_size: 96
  vocab_size: 257
  sliding_window: 8
