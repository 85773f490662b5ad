"""The names that families give to the same fields of a config, as regular expressions."""

import re
from collections.abc import Mapping
from typing import Any

LAYERS = "num_hidden_layers|n_layers?|num_layers|num_blocks|decoder_layers|num_layers_per_stack"
HIDDEN = "hidden_size|n_embd|d_model"
HEADS = "(swa_)?(num_|decoder_)?attention_heads(_per_layer)?|n_heads?|num_heads"
KV_HEADS = "(swa_)?num_key_value_heads|num_kv_heads|num_query_groups"
EXPERTS = "n_routed_experts|num_local_experts|num_experts|moe_num_experts"
EXPERTS_PER_TOKEN = "num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts"
EXPERT_GROUPS = "n_group|num_expert_group"
# Some default configs leave one of these empty, though their model cannot do without it.
OFTEN_NEEDED = f"head_dim|layer_types|indexer_\\w+|n_shared_experts|{KV_HEADS}|{EXPERTS}|{EXPERTS_PER_TOKEN}"


def first_among(fields: Mapping[str, Any], pattern: str) -> int:
    """The first value other than 0 among the integer fields whose names match, or 0."""
    numbers = (value for name, value in fields.items() if re.fullmatch(pattern, name) and type(value) is int)
    return next(filter(None, numbers), 0)


def empty_among(fields: Mapping[str, Any], pattern: str) -> list[str]:
    return [name for name, value in fields.items() if value is None and re.fullmatch(pattern, name)]
