"""Qwen3.5: mostly gated delta nets, with a gated attention between them, and norms of 1 + weight."""

from functools import partial
from typing import Any

from runners.backends.megatron.families import qwen3
from runners.backends.megatron.families.family import Values

_SIZES = ("conv_kernel_dim", "key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")


def _third(number: int, values: Values) -> list[tuple[int, int]]:
    """The queries', the keys' or the values' rows of a matrix that stacks them."""
    keys = values["linear_num_key_heads"] * values["linear_key_head_dim"]
    sizes = keys, keys, values["linear_num_value_heads"] * values["linear_value_head_dim"]
    return [(number * keys, sizes[number])]


def _pattern(values: Values) -> dict[str, Any]:
    return {"linear_attention_freq": [int(kind == "linear_attention") for kind in values["layer_types"]]}


_STACKED = {
    f"self_attention.{ours}.weight.{part}": (f"linear_attn.{theirs}.weight", partial(_third, number))
    for ours, theirs in (("in_proj", "in_proj_qkv"), ("conv1d", "conv1d"))
    for number, part in enumerate(("query", "key", "value"))
}
FAMILY = qwen3.FAMILY.but(
    block={
        "self_attention.out_norm": ("linear_attn.norm",),
        "self_attention.out_proj": ("linear_attn.out_proj",),
    },
    tensors={
        **{ours: theirs for ours, (theirs, _) in _STACKED.items()},
        "self_attention.in_proj.weight.z": "linear_attn.in_proj_z.weight",
        "self_attention.in_proj.weight.beta": "linear_attn.in_proj_b.weight",
        "self_attention.in_proj.weight.alpha": "linear_attn.in_proj_a.weight",
        "self_attention.A_log": "linear_attn.A_log",
        "self_attention.dt_bias": "linear_attn.dt_bias",
    },
    rows={ours: runs for ours, (_, runs) in _STACKED.items()},
    fields={f"linear_{size}": f"linear_{size}" for size in _SIZES},
    constants={
        "experimental_attention_variant": "gated_delta_net",
        "attention_output_gate": True,
        "layernorm_zero_centered_gamma": True,
    },
    computed=_pattern,
    edits=("delta_net",),
)
