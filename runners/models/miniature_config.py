"""Shrinks a model's config to a miniature's. Each trait stays, at a size where it affects the output."""

from typing import Any

from transformers import PreTrainedConfig

from runners.models.config import build_empty
from runners.traits import Traits

NUM_LAYERS = NUM_HEADS = NUM_EXPERTS = 8  # enough for 8 ranks along any axis
HIDDEN_SIZE = 64
VOCAB_SIZE = 257  # holds every byte, and is odd so that tensor parallelism must pad it
WINDOW = 8  # shorter than every shipped input, so that the window really masks tokens


def shrink_config(config: PreTrainedConfig, traits: Traits, trust_remote_code: bool) -> dict[str, Any]:
    fields = config.to_dict()
    fields.pop("quantization_config", None)
    num_kv_heads = {traits.num_heads: NUM_HEADS, 1: 1}.get(traits.num_kv_heads, NUM_HEADS // 2)
    sizes: dict[str, Any] = {
        "num_hidden_layers": NUM_LAYERS,
        "num_attention_heads": NUM_HEADS,
        "num_key_value_heads": num_kv_heads,
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": 96,
        "n_inner": 96,
        "shared_expert_intermediate_size": 96,
        "moe_intermediate_size": 32,
        "vocab_size": VOCAB_SIZE,
        "num_local_experts": NUM_EXPERTS,
        "num_experts": NUM_EXPERTS,
        "n_routed_experts": NUM_EXPERTS,
        "num_experts_per_tok": min(traits.experts_per_token, NUM_EXPERTS // 2),
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if any(traits.windows):
        sizes["sliding_window"] = WINDOW
    layers = _representative_layers(traits)
    if fields.get("layer_types"):
        sizes["layer_types"] = [fields["layer_types"][layer] for layer in layers]
    if "mlp_only_layers" in fields:
        sizes["mlp_only_layers"] = [i for i, layer in enumerate(layers) if layer not in traits.moe_layers]
        sizes["decoder_sparse_step"] = 1
    for name, value in sizes.items():
        if (stored := config.attribute_map.get(name, name)) in fields:
            fields[stored] = value
    return _keep_head_size(config, fields, traits, trust_remote_code)


def _representative_layers(traits: Traits) -> list[int]:
    """Which layers of the full model the miniature copies.

    These are the first ones, except that each kind of layer that first appears later takes a place at the
    end.
    """
    kinds = [(window, layer in traits.moe_layers) for layer, window in enumerate(traits.windows)]
    layers = [layer % traits.num_layers for layer in range(NUM_LAYERS)]
    late = [kinds.index(kind) for kind in dict.fromkeys(kinds) if kinds.index(kind) >= NUM_LAYERS]
    return layers[: NUM_LAYERS - len(late)] + late


def _keep_head_size(
    config: PreTrainedConfig, fields: dict[str, Any], traits: Traits, trust_remote_code: bool
) -> dict[str, Any]:
    """Keeps the full model's head size.

    It sets `head_dim` if the model reads that field, and otherwise a hidden size of heads × head size.
    """
    narrow = {**fields, "head_dim": traits.head_size}
    try:
        model = build_empty(type(config).from_dict(dict(narrow)), trust_remote_code)
        attention = model.get_submodule(traits.anatomy.inside(0, traits.anatomy.attention))
        if getattr(attention, "head_dim", None) == traits.head_size:
            return narrow
    except (AttributeError, ValueError):  # head_dim is a property, or must match the hidden size
        pass
    return {**fields, config.attribute_map.get("hidden_size", "hidden_size"): NUM_HEADS * traits.head_size}
