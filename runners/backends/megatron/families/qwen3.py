"""Qwen3 is Llama with a norm on the queries and one on the keys."""

from runners.backends.megatron.families import llama

QK_NORM = {
    "self_attention.q_layernorm": ("self_attn.q_norm",),
    "self_attention.k_layernorm": ("self_attn.k_norm",),
}
FAMILY = llama.FAMILY.but(block=QK_NORM)
