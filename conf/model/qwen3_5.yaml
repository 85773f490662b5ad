description: A miniature Qwen3.5, with gated delta nets and gated attention
config:
  model_type: qwen3_5_text
  num_hidden_layers: 4
  hidden_size: 64
  num_attention_heads: 8
  num_key_value_heads: 4
  intermediate_size: 96
  vocab_size: 257
  head_dim: 16
  layer_types: [linear_attention, full_attention, linear_attention, full_attention]
  linear_num_key_heads: 4
  linear_num_value_heads: 8
  linear_key_head_dim: 16
  linear_value_head_dim: 12
  rope_parameters: {rope_type: default, rope_theta: 1.0e+4, partial_rotary_factor: 0.25}
