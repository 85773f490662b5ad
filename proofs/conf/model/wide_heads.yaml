description: A miniature Qwen2 with heads of 64, whose RoPE has frequencies enough to round
config:
  model_type: qwen2
  num_hidden_layers: 2
  hidden_size: 128
  num_attention_heads: 2
  num_key_value_heads: 1
  intermediate_size: 96
  vocab_size: 257
  rope_parameters: {rope_type: default, rope_theta: 1.0e+6}
