description: The miniature Qwen2 with 8 layers, for deep pipelines
config:
  model_type: qwen2
  num_hidden_layers: 8
  hidden_size: 64
  num_attention_heads: 8
  num_key_value_heads: 4
  intermediate_size: 96
  vocab_size: 257
  rms_norm_eps: 1.0e-6
  rope_parameters: {rope_type: default, rope_theta: 1.0e+6}
