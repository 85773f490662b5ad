description: A miniature Llama, with linear RoPE scaling and a tied head
config:
  model_type: llama
  num_hidden_layers: 4
  hidden_size: 64
  num_attention_heads: 8
  num_key_value_heads: 4
  intermediate_size: 96
  vocab_size: 257
  tie_word_embeddings: true
  max_position_embeddings: 16384
  rope_parameters: {rope_type: linear, rope_theta: 1.0e+4, factor: 4.0}
