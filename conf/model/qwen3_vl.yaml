description: A miniature Qwen3-VL, whose tower also feeds the first blocks. `input=images` tests the tower
config:
  model_type: qwen3_vl
  vision_start_token_id: 248
  vision_end_token_id: 249
  image_token_id: 250
  video_token_id: 251
  text_config:
    num_hidden_layers: 4
    hidden_size: 64
    num_attention_heads: 8
    num_key_value_heads: 4
    intermediate_size: 96
    vocab_size: 257
    head_dim: 16
    rope_parameters: {rope_type: default, rope_theta: 1.0e+2, mrope_section: [4, 2, 2], mrope_interleaved: true}
  vision_config:
    depth: 2
    hidden_size: 32
    intermediate_size: 48
    num_heads: 2
    out_hidden_size: 64
    patch_size: 4
    num_position_embeddings: 16
    deepstack_visual_indexes: [0, 1]
