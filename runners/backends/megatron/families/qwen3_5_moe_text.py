"""Qwen3.5-MoE is Qwen3.5 with Qwen2-MoE's experts."""

from runners.backends.megatron.families import mixtral, qwen2_moe, qwen3_5_text

FAMILY = qwen3_5_text.FAMILY.but(block=mixtral.EXPERTS).but(**qwen2_moe.SHARED_EXPERT)
