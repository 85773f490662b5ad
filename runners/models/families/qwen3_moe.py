"""Qwen3-MoE is Qwen3 with Mixtral's experts."""

from dataclasses import replace

from runners.models.families import mixtral, qwen3

FAMILY = replace(qwen3.FAMILY, block=qwen3.FAMILY.block | mixtral.EXPERTS)
