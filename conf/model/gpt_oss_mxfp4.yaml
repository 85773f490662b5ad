description: The miniature gpt-oss, with its experts stored in mxfp4
config:
  model_type: gpt_oss
  num_hidden_layers: 4
  hidden_size: 64
  num_attention_heads: 8
  num_key_value_heads: 4
  intermediate_size: 96
  vocab_size: 257
  head_dim: 16
  sliding_window: 8
  num_local_experts: 4
  num_experts_per_tok: 2
  swiglu_limit: 2.0
  rope_parameters:
    rope_type: yarn
    rope_theta: 1.5e+5
    factor: 32.0
    original_max_position_embeddings: 8
    beta_fast: 0.5
    beta_slow: 0.05
    truncate: false
  quantization_config:
    quant_method: mxfp4
    modules_to_not_convert: [model.layers.*.self_attn, model.layers.*.mlp.router, model.embed_tokens, lm_head]
