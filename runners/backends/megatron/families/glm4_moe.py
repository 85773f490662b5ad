"""GLM-4.5 has DeepSeek-V3's experts behind a plain attention, with RoPE on half of each head."""

from runners.backends.megatron.families import deepseek_v3, qwen3

FAMILY = deepseek_v3.ROUTED.but(block=qwen3.QK_NORM, harmless={"use_qk_norm"})
