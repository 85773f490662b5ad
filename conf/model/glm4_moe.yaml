description: A miniature GLM-4.5, with a dense first layer, a router bias and RoPE on half of a head
config:
  model_type: glm4_moe
  num_hidden_layers: 4
  hidden_size: 64
  num_attention_heads: 8
  num_key_value_heads: 4
  intermediate_size: 96
  vocab_size: 257
  head_dim: 16
  attention_bias: true
  use_qk_norm: true
  moe_intermediate_size: 32
  n_routed_experts: 4
  num_experts_per_tok: 2
  routed_scaling_factor: 2.5
  rope_parameters: {rope_type: default, rope_theta: 1.0e+6, partial_rotary_factor: 0.5}
