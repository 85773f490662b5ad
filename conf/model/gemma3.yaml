description: A miniature Gemma 3 with its SigLIP tower, which `input=images` tests
config:
  model_type: gemma3
  boi_token_index: 248
  eoi_token_index: 249
  image_token_index: 250
  mm_tokens_per_image: 9
  text_config:
    num_hidden_layers: 4
    hidden_size: 64
    num_attention_heads: 8
    num_key_value_heads: 4
    intermediate_size: 96
    vocab_size: 257
    head_dim: 16
    query_pre_attn_scalar: 12
    sliding_window: 8
    layer_types: [sliding_attention, full_attention, sliding_attention, full_attention]
    rope_parameters:
      sliding_attention: {rope_type: default, rope_theta: 1.0e+4}
      full_attention: {rope_type: linear, rope_theta: 1.0e+6, factor: 8.0}
  vision_config:
    num_hidden_layers: 2
    hidden_size: 32
    intermediate_size: 48
    num_attention_heads: 2
    image_size: 24
    patch_size: 4
    vision_use_head: false
