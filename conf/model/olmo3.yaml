description: A miniature OLMo 3, with norms only after each part, and YaRN on its full layers
config:
  model_type: olmo3
  num_hidden_layers: 4
  hidden_size: 64
  num_attention_heads: 8
  num_key_value_heads: 4
  intermediate_size: 96
  vocab_size: 257
  head_dim: 16
  eos_token_id: null
  sliding_window: 8
  layer_types: [sliding_attention, full_attention, sliding_attention, full_attention]
  rope_parameters:
    sliding_attention: {rope_type: default, rope_theta: 5.0e+5}
    full_attention:
      rope_type: yarn
      rope_theta: 5.0e+5
      factor: 8.0
      original_max_position_embeddings: 8
      beta_fast: 0.5
      beta_slow: 0.05
      attention_factor: 1.25
