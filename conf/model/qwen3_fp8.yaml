description: The miniature Qwen3, stored in block-fp8, in whole blocks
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
  quantization_config: {quant_method: fp8, fmt: e4m3, activation_scheme: dynamic, weight_block_size: [16, 16]}
