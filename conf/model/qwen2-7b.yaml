description: Qwen2-7B-Instruct, a download of 15 GB
source: Qwen/Qwen2-7B-Instruct
# Lets dry_run=true and miniature=true work without a network. A real run reads the checkpoint's own.
config:
  model_type: qwen2
  num_hidden_layers: 28
  hidden_size: 3584
  intermediate_size: 18944
  num_attention_heads: 28
  num_key_value_heads: 4
  vocab_size: 152064
  rms_norm_eps: 1.0e-6
  rope_parameters: {rope_type: default, rope_theta: 1.0e+6}
  tie_word_embeddings: false
  sliding_window: 131072
  use_sliding_window: false
