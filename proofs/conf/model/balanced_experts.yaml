description: A miniature Mixtral whose config asks for the balancing loss
config:
  model_type: mixtral
  num_hidden_layers: 2
  hidden_size: 64
  num_attention_heads: 8
  num_key_value_heads: 4
  intermediate_size: 96
  num_local_experts: 4
  num_experts_per_tok: 2
  vocab_size: 257
  output_router_logits: true
  router_aux_loss_coef: 0.02
