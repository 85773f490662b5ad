description: A miniature Qwen2-MoE, with a gated shared expert and YaRN
config:
  model_type: qwen2_moe
  num_hidden_layers: 4
  hidden_size: 64
  num_attention_heads: 8
  num_key_value_heads: 4
  intermediate_size: 96
  vocab_size: 257
  head_dim: 16
  moe_intermediate_size: 32
  shared_expert_intermediate_size: 48
  num_experts: 4
  num_experts_per_tok: 2
  max_position_embeddings: 32768
  rope_parameters:
    rope_type: yarn
    rope_theta: 1.0e+4
    factor: 4.0
    original_max_position_embeddings: 8
    beta_fast: 0.5
    beta_slow: 0.05
