"""Qwen3-MoE is Qwen3 with Mixtral's experts."""

from runners.backends.megatron.families import mixtral, qwen3

FAMILY = qwen3.FAMILY.but(block=mixtral.EXPERTS)
