"""OLMo 3: norms after each part and not before, QK-norms over all heads, and RoPE by kind of layer."""

from runners.backends.megatron.families import gemma3_text, qwen3

FAMILY = qwen3.FAMILY.but(block=gemma3_text.POST_NORMS, edits=("post_norms", "no_pre_norms", "wide_qk_norms"))
