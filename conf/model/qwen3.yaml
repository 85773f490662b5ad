description: A miniature Qwen3, with QK-norm and a head size of its own
config:
  model_type: qwen3
  num_hidden_layers: 4
  hidden_size: 64
  num_attention_heads: 8
  num_key_value_heads: 4
  intermediate_size: 96
  vocab_size: 257
  head_dim: 16
  rope_parameters: {rope_type: default, rope_theta: 1.0e+6}
