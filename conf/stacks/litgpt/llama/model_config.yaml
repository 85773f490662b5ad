# A small Llama in litgpt's words, for a tokenizer of bytes. Under `fit` it gets random weights.
name: llama
block_size: 512
vocab_size: 256
padded_vocab_size: 256
n_layer: 2
n_embd: 64
n_head: 4
n_query_groups: 2
intermediate_size: 160
rotary_percentage: 1.0
parallel_residual: false
bias: false
norm_class_name: RMSNorm
mlp_class_name: LLaMAMLP
