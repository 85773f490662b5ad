"""Phi-3 is Llama with one matrix for query, key and value, and one for gate and up."""

from runners.backends.megatron.families import llama

FAMILY = llama.FAMILY.but(
    block={"self_attention.linear_qkv": ("self_attn.qkv_proj",), "mlp.linear_fc1": ("mlp.gate_up_proj",)},
    harmless={"original_max_position_embeddings"},  # only LongRoPE reads it, which is a gap of its own
)
