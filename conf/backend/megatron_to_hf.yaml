description: Megatron trains, and hf samples from the trained weights
extends: megatron
sampler: hf
