description: A miniature Phi-3, with fused projections, a window and RoPE on three quarters of a head
config:
  model_type: phi3
  num_hidden_layers: 4
  hidden_size: 64
  num_attention_heads: 8
  num_key_value_heads: 4
  intermediate_size: 96
  vocab_size: 257
  head_dim: 16
  rms_norm_eps: 1.0e-6
  sliding_window: 8
  rope_parameters: {rope_type: default, rope_theta: 5.0e+4, partial_rotary_factor: 0.75}
  pad_token_id: null # the defaults lie outside this vocabulary
  eos_token_id: null
