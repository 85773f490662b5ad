"""Qwen2 has Llama's modules. Its query, key and value biases come from the model's parameters."""

from runners.backends.megatron.families import llama

FAMILY = llama.FAMILY
