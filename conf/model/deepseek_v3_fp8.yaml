description: The miniature DeepSeek-V3, stored in block-fp8. As in the real one, a latent projection ends in half a block
config:
  model_type: deepseek_v3
  num_hidden_layers: 4
  hidden_size: 64
  num_attention_heads: 8
  num_key_value_heads: 8
  intermediate_size: 96
  vocab_size: 257
  q_lora_rank: 48
  kv_lora_rank: 32
  qk_nope_head_dim: 16
  qk_rope_head_dim: 8
  v_head_dim: 12
  moe_intermediate_size: 32
  n_routed_experts: 16
  num_experts_per_tok: 4
  n_group: 4
  topk_group: 2
  routed_scaling_factor: 2.5
  first_k_dense_replace: 1
  rope_parameters:
    rope_type: yarn
    rope_theta: 1.0e+4
    factor: 40.0
    original_max_position_embeddings: 8
    beta_fast: 0.5
    beta_slow: 0.05
    mscale: 1.0
    mscale_all_dim: 1.0
  quantization_config: {quant_method: fp8, fmt: e4m3, activation_scheme: dynamic, weight_block_size: [16, 16]}
