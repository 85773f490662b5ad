description: Megatron trains, and SGLang samples from the trained weights
extends: megatron
sampler: sglang
