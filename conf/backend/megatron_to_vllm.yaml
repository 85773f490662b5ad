description: Megatron trains, and vLLM samples from the trained weights
extends: megatron
sampler: vllm
