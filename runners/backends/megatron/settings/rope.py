"""Reads a Hugging Face config's RoPE as Megatron's settings. Imports no torch."""

import math
from collections.abc import Iterator
from typing import Any

from runners.traits import Traits

Rope = dict[str, Any]  # one set of HF's `rope_parameters`
# Megatron's Llama 3 scaling takes only the factor, and has the other settings fixed at these values.
LLAMA3_CONSTANTS = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def rope_by_layer(traits: Traits) -> list[Rope]:
    values = traits.config.values
    rope = values.get("rope_parameters") or {}
    return [rope.get(kind, rope) for kind in values.get("layer_types") or [""] * traits.num_layers]


def main_rope(traits: Traits) -> Rope:
    """The RoPE that GPTModel is built with. Where layers differ, that of a layer with no window."""
    return rope_by_layer(traits)[traits.windows.index(None) if None in traits.windows else 0]


def rope_gaps(traits: Traits, is_latent: bool) -> Iterator[str]:
    for rope in {str(rope): rope for rope in rope_by_layer(traits)}.values():
        kind = rope.get("rope_type", "default")
        if kind not in (("default", "yarn") if is_latent else ("default", "yarn", "linear", "llama3")):
            yield f"rope_type={kind}"
        fixed: dict[str, Any] = dict(LLAMA3_CONSTANTS) if kind == "llama3" else {}
        if is_latent:
            fixed["truncate"] = True
        for key, value in fixed.items():
            if rope.get(key) not in (None, value):
                yield f"RoPE with {key}={rope[key]}"
        if kind == "yarn" and rope != main_rope(traits):
            yield "YaRN that differs between layers"


def gpt_model_arguments(rope: Rope, traits: Traits) -> dict[str, Any]:
    if not rope:
        return {"position_embedding_type": "learned_absolute"}
    kind = rope["rope_type"]
    # Some families ignore the factor in their config.
    is_partial = traits.rotary_size < traits.head_size
    return {
        "position_embedding_type": "yarn" if kind == "yarn" else "rope",
        "rotary_base": rope["rope_theta"],
        "rotary_percent": rope["partial_rotary_factor"] if is_partial else 1.0,
        "rope_scaling": kind == "llama3",
        **({"rope_scaling_factor": rope["factor"]} if kind == "llama3" else {}),
        "seq_len_interpolation_factor": rope["factor"] if kind == "linear" else None,
    }


def yarn_settings(rope: Rope, traits: Traits, is_latent: bool) -> dict[str, Any]:
    """Under the names that `MLATransformerConfig` has. GPTModel reads the same ones with `yarn_` in front."""
    if rope.get("rope_type") != "yarn":
        return {}
    length = rope["original_max_position_embeddings"]
    factor = rope.get("factor") or traits.max_positions / length
    growth = 0.1 * math.log(max(factor, 1))
    mscale = rope.get("mscale")
    all_dim = rope.get("mscale_all_dim") or 0.0
    # Megatron scales by (1 + growth × mscale) / (1 + growth × mscale_all_dim), and takes no factor as such.
    if growth and (rope.get("attention_factor") or not (mscale and all_dim)):
        scale = rope.get("attention_factor") or 1 + growth
        mscale = (scale * (1 + growth * all_dim) - 1) / growth
    return {
        "rotary_scaling_factor": factor,
        "original_max_position_embeddings": length,
        "beta_fast": rope.get("beta_fast") or 32.0,
        "beta_slow": rope.get("beta_slow") or 1.0,
        "mscale": mscale or 0.0,
        "mscale_all_dim": all_dim,
        **({} if is_latent else {"correction_range_round_to_int": rope.get("truncate", True)}),
    }
