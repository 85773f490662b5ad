"""Mistral has Llama's modules. Its sliding window comes from the model's traits."""

from runners.backends.megatron.families import llama

FAMILY = llama.FAMILY
