description: A miniature Nemotron-H, a hybrid whose blocks are each a Mamba-2 mixer, an attention or an MLP
config:
  model_type: nemotron_h
  hybrid_override_pattern: "M*M-"
  hidden_size: 64
  num_attention_heads: 8
  num_key_value_heads: 4
  head_dim: 16
  intermediate_size: 96
  vocab_size: 257
  # Triton's interpreter takes its time by the head and the chunk. 16 is the least that a GPU's kernels take.
  mamba_num_heads: 4
  mamba_head_dim: 16
  n_groups: 2
  ssm_state_size: 16
  chunk_size: 16
