description: hf trains a LoRA, and vLLM gets the adapter itself
extends: hf
lora: {r: 8, lora_alpha: 16, target_modules: all-linear}
sampler: vllm
sends: adapter
