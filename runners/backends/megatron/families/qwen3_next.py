"""Qwen3-Next is Qwen3.5-MoE with the delta net's inputs in two matrices, grouped by key head."""

from runners.backends.megatron.families import qwen3_5_moe_text
from runners.backends.megatron.families.family import Runs, Values

_MATRICES = {"in_proj_qkvz": ("query", "key", "value", "z"), "in_proj_ba": ("beta", "alpha")}


def _by_key_head(parts: tuple[str, ...], part: str) -> Runs:
    def runs(values: Values) -> list[tuple[int, int]]:
        num_heads = values["linear_num_key_heads"]
        key = values["linear_key_head_dim"]
        ratio = values["linear_num_value_heads"] // num_heads
        value = ratio * values["linear_value_head_dim"]
        widths = {"query": key, "key": key, "value": value, "z": value, "beta": ratio, "alpha": ratio}
        sizes = [widths[name] for name in parts]
        first = sum(sizes[: parts.index(part)])
        return [(head * sum(sizes) + first, widths[part]) for head in range(num_heads)]

    return runs


_INPUTS = [
    (f"self_attention.in_proj.weight.{part}", matrix, part)
    for matrix, parts in _MATRICES.items()
    for part in parts
]
FAMILY = qwen3_5_moe_text.FAMILY.but(
    tensors={ours: f"linear_attn.{matrix}.weight" for ours, matrix, _ in _INPUTS},
    rows={ours: _by_key_head(_MATRICES[matrix], part) for ours, matrix, part in _INPUTS},
)
