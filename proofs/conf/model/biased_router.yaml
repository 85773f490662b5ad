description: A miniature GLM-4 MoE, whose routers choose by a bias that is a buffer
config:
  model_type: glm4_moe
  num_hidden_layers: 2
  first_k_dense_replace: 1
  hidden_size: 64
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 16
  intermediate_size: 96
  moe_intermediate_size: 32
  n_routed_experts: 8
  num_experts_per_tok: 2
  vocab_size: 257
