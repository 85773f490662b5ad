description: A miniature Llama 3, with its RoPE scaling
config:
  model_type: llama
  num_hidden_layers: 4
  hidden_size: 64
  num_attention_heads: 8
  num_key_value_heads: 4
  intermediate_size: 96
  vocab_size: 257
  head_dim: 16
  rms_norm_eps: 1.0e-5
  max_position_embeddings: 131072
  rope_parameters:
    rope_type: llama3
    rope_theta: 5.0e+5
    factor: 32.0
    low_freq_factor: 1.0
    high_freq_factor: 4.0
    original_max_position_embeddings: 8192
