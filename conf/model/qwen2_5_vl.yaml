description: A miniature Qwen2.5-VL, with windows in its tower. `input=images` tests the tower
config:
  model_type: qwen2_5_vl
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
    bos_token_id: 0
    eos_token_id: 0
    # With a usual theta, the last axis would hardly turn within a small picture.
    rope_parameters: {rope_type: default, rope_theta: 1.0e+1, mrope_section: [2, 1, 1]}
  vision_config:
    depth: 2
    hidden_size: 32
    intermediate_size: 48
    num_heads: 2
    out_hidden_size: 64
    patch_size: 4
    window_size: 16
    fullatt_block_indexes: [1]
