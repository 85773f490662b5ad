"""Nemotron-H: each block has one part, a Mamba-2 mixer, an attention with no positions, or an MLP."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from runners.backends.megatron.families.family import Family, Values
from runners.obstacles import Unjudged

_SYMBOLS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-"}
# The parts that each of the mixer's tensors stacks, in both libraries' order. tp splits each by itself.
_STACKS = {
    "in_proj.weight": ("z", "x", "B", "C", "dt"),
    "conv1d.weight": ("x", "B", "C"),
    "conv1d.bias": ("x", "B", "C"),
}
# What `MambaMixer` has no other value for. The epsilon is that of its gated norm.
_FIXED = {"layer_norm_epsilon": 1e-5, "mamba_hidden_act": "silu", "use_bias": False, "use_conv_bias": True}
_OF_INITIALISATION = {"time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual"}
_UNREAD = {"expand", "use_mamba_kernels", "num_logits_to_keep", "mamba_ssm_cache_dtype", "mamba_proj_bias"}
# Hugging Face builds neither experts nor a prediction head for a pattern that `_gaps` admits.
_OF_ABSENT_PARTS = {"n_routed_experts", "moe_shared_expert_intermediate_size", "mtp_layers_block_type"}


def _rows(parts: tuple[str, ...], part: str, values: Values) -> list[tuple[int, int]]:
    inner = values["mamba_num_heads"] * values["mamba_head_dim"]
    state = values["n_groups"] * values["ssm_state_size"]
    sizes = {"z": inner, "x": inner, "B": state, "C": state, "dt": values["mamba_num_heads"]}
    return [(sum(sizes[earlier] for earlier in parts[: parts.index(part)]), sizes[part])]


def _model_arguments(values: Values) -> dict[str, Any]:
    return {
        "position_embedding_type": "none",
        "hybrid_override_pattern": "".join(_SYMBOLS[kind] for kind in values["layers_block_type"]),
        "mixer_arguments": {"d_conv": values["conv_kernel"], "chunk_size": values["chunk_size"]},
    }


def _gaps(values: Values) -> Iterator[str]:
    for name, fixed in _FIXED.items():
        if values[name] != fixed:
            yield f"a Mamba mixer with {name}={values[name]}"
    low, high = values.get("time_step_limit") or (0, None)
    if low or (isinstance(high, int | float) and math.isfinite(high)):
        yield "a limit on Mamba's time step"
    if "moe" in values["layers_block_type"]:
        yield Unjudged("a Nemotron-H with experts")


FAMILY = Family(
    fields={
        "layernorm_epsilon": "layer_norm_epsilon",
        "mamba_num_heads": "mamba_num_heads",
        "mamba_head_dim": "mamba_head_dim",
        "mamba_num_groups": "n_groups",
        "mamba_state_dim": "ssm_state_size",
    },
    constants={"normalization": "RMSNorm", "is_hybrid_model": True},
    activation="mlp_hidden_act",
    outer={
        "embedding.word_embeddings": ("model.embeddings",),
        "decoder.final_norm": ("model.norm_f",),
        "output_layer": ("lm_head",),
    },
    block={
        **dict.fromkeys(("norm", "input_layernorm", "pre_mlp_layernorm"), ("norm",)),
        "mixer.norm": ("mixer.norm",),
        "mixer.out_proj": ("mixer.out_proj",),
        "self_attention.linear_qkv": ("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
        "self_attention.linear_proj": ("mixer.o_proj",),
        "mlp.linear_fc1": ("mixer.up_proj",),
        "mlp.linear_fc2": ("mixer.down_proj",),
    },
    tensors={
        **{f"mixer.{name}.{part}": f"mixer.{name}" for name, parts in _STACKS.items() for part in parts},
        **{f"mixer.{name}": f"mixer.{name}" for name in ("A_log", "D", "dt_bias")},
    },
    rows={
        f"mixer.{name}.{part}": partial(_rows, parts, part)
        for name, parts in _STACKS.items()
        for part in parts
    },
    harmless=frozenset(
        {"layers_block_type", "conv_kernel", "chunk_size", "time_step_limit", *_FIXED}
        | _OF_INITIALISATION
        | _UNREAD
        | _OF_ABSENT_PARTS
    ),
    model_arguments=_model_arguments,
    gaps=_gaps,
    edits=("mamba_stack",),
    packages=("mamba-ssm",),
)
