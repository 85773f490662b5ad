description: A miniature Qwen3-MoE, with QK-norm and 2 of 4 experts for each token
config:
  model_type: qwen3_moe
  num_hidden_layers: 4
  hidden_size: 64
  num_attention_heads: 8
  num_key_value_heads: 4
  intermediate_size: 96
  vocab_size: 257
  head_dim: 16
  moe_intermediate_size: 32
  num_experts: 4
  num_experts_per_tok: 2
  norm_topk_prob: true
  rope_parameters: {rope_type: default, rope_theta: 1.0e+6}
