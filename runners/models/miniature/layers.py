"""Chooses the layers that a miniature copies, and rewrites the config's fields that speak of layers."""

import re
from collections import defaultdict
from typing import Any

from runners.models.miniature import config_names as names
from runners.traits import Traits

NUM_LAYERS = 8  # enough for 8 pipeline stages
# Fields that list the numbers of some layers.
_LISTS = (
    "mlp_only_layers|moe_layers|attn_layer_indices|full_attn_idxs|index_layers|(hybrid|local|ple)_layer_ids"
)
# Fields that count the first layers, and so are also the number of the next one.
_FIRST = (
    "first_k_dense_replace|num_dense_(layers|blocks)|max_window_layers|moe_layer_start_index"
    "|loop_layer_index_(start|end)"
)
_LAST = "num_kv_shared_layers"


def layer_structures(traits: Traits) -> list[frozenset[str]]:
    """For each layer, the names of its parameters."""
    local_names = defaultdict(set)
    for parameter in traits.parameters.parameters.values():
        local_names[parameter.layer].add(parameter.local_name)
    return [frozenset(local_names[layer]) for layer in range(traits.num_layers)]


def keep_layers(fields: dict[str, Any], traits: Traits, depth: int | None = None) -> dict[str, Any]:
    """The changes to the fields that leave only the first `depth` layers, or with None a miniature's."""
    total = traits.num_layers
    by_layer = {
        name: value
        for name, value in fields.items()
        if isinstance(value, list)
        and len(value) == total
        and not re.fullmatch(f"{_LISTS}|.*_multipliers", name)
    }
    kinds = [value for name, value in by_layer.items() if name != "kv_source_layers"]
    kept = list(range(depth)) if depth else _choose(traits, kinds)
    changes: dict[str, Any] = {name: [value[layer] for layer in kept] for name, value in by_layer.items()}
    for name, value in fields.items():
        if value is None:
            continue
        if re.fullmatch(names.LAYERS, name):
            changes[name] = value * len(kept) // total
        elif re.fullmatch(_LISTS, name):
            changes[name] = [new for new, old in enumerate(kept) if old in value]
        elif re.fullmatch(_FIRST, name) and total >= len(kept):
            changes[name] = sum(old < value for old in kept)
        elif re.fullmatch(_LAST, name):
            changes[name] = sum(old >= total - value for old in kept)
    return changes | _odd_fields(fields | changes, fields, traits, kept)


def _choose(traits: Traits, lists: list[list[Any]]) -> list[int]:
    """The layers to keep: one of each kind, the last, and the earliest that fit. A short model repeats."""
    if traits.num_layers < NUM_LAYERS:
        return [layer % traits.num_layers for layer in range(NUM_LAYERS)]
    # A list with many different values tells every layer apart, and so does not sort them into kinds.
    lists = [values for values in lists if len(set(map(str, values))) <= NUM_LAYERS // 2]
    kinds = [
        (structure, *(str(values[layer]) for values in lists))
        for layer, structure in enumerate(layer_structures(traits))
    ]
    firsts = {kinds.index(kind) for kind in kinds if kind != kinds[-1] or kinds.index(kind) < NUM_LAYERS}
    firsts.add(traits.num_layers - 1)
    others = [layer for layer in range(traits.num_layers) if layer not in firsts]
    return sorted([*firsts, *others[: max(0, NUM_LAYERS - len(firsts))]])


def _odd_fields(new: dict[str, Any], old: dict[str, Any], traits: Traits, kept: list[int]) -> dict[str, Any]:
    """The changes to fields that follow a rule of their own, for those that the config has."""
    rules = {
        "decoder_sparse_step": lambda: 1,
        "mlp_only_layers": lambda: [i for i, layer in enumerate(kept) if layer not in traits.moe_layers],
        "moe_layer_end_index": lambda: sum(layer <= old["moe_layer_end_index"] for layer in kept) - 1,
        "attention_types": lambda: [[new["attention_layers"], 1]],
        "n_layers_per_attn_res_block": lambda: 1,
        "kv_source_layers": lambda: [
            kept.index(source) if source in kept else i for i, source in enumerate(new["kv_source_layers"])
        ],
        "per_layer_config": lambda: {
            str(i): changes
            for i, layer in enumerate(kept)
            for number, changes in old["per_layer_config"].items()
            if int(number) == layer
        },
    }
    return {name: rule() for name, rule in rules.items() if old.get(name) is not None}
