"""Compares a field of someone's Megatron config, from flags or a checkpoint, with what the model needs."""

import math
import re
from collections.abc import Mapping
from typing import Any

from runners.backends.rules.idle import matches

_ONE_IS_OFF = "seq_len_interpolation_factor moe_router_topk_scaling_factor moe_router_num_groups"
_ZERO_IS_ON = "softmax_scale *clamp_value *_capacity_factor moe_router_force_biased"


def is_unread(name: str, needed: Mapping[str, Any]) -> bool:
    """Whether the field can have any value, in a model whose other fields are those in `needed`."""
    if name == "add_qkv_bias":
        return bool(needed["add_bias_linear"])  # which gives every projection a bias
    if name == "ffn_hidden_size":  # only a layer without experts has it
        return bool(needed.get("num_moe_experts")) and not isinstance(needed.get("moe_layer_freq"), list)
    return name == "max_sequence_length"  # models are often trained on shorter sequences


def agrees(name: str, value: Any, needed: Mapping[str, Any], rel_tol: float = 0.0) -> bool:
    """Whether `value` means the same as the model's own value of the field."""
    if name == "moe_layer_freq" and needed.get("num_moe_experts"):
        num_layers = needed["num_layers"]
        return layer_pattern(value, num_layers) == layer_pattern(needed.get(name, 1), num_layers)
    theirs = _normalised(name, value, needed)
    ours = _normalised(name, needed.get(name), needed)
    if type(theirs) in (int, float) and type(ours) in (int, float):
        return math.isclose(theirs, ours, rel_tol=rel_tol)
    # None, False and 0 all mean "off", and Megatron-LM's defaults are not always the dataclass's.
    return theirs == ours or not (theirs or ours or matches(name, _ZERO_IS_ON))


def _normalised(name: str, value: Any, needed: Mapping[str, Any]) -> Any:
    """One spelling for the values of a field that mean the same."""
    num_layers = needed["num_layers"]
    has_window = name == "window_attn_skip_freq" and needed.get("window_size")
    if has_window or (name == "linear_attention_freq" and needed.get(name)):
        if not value or type(value) is int:  # every nth layer has the plain attention
            return [int(not value or (layer + 1) % value != 0) for layer in range(num_layers)]
        return layer_pattern(value, num_layers)
    if name == "window_size" and value:
        return re.findall(r"-?\d+", str(value)) or value
    if isinstance(value, list | tuple):
        return None if name == "no_rope_freq" and not any(value) else list(value)
    if name == "softmax_scale" and isinstance(value, float):
        return None if math.isclose(value, needed["kv_channels"] ** -0.5, rel_tol=1e-7) else value
    return None if value == 1 and matches(name, _ONE_IS_OFF) else value


def layer_pattern(value: Any, num_layers: int) -> list[int] | None:
    """A 0 or 1 for each layer, from "every nth", a list, or a sum of lists such as `([0]*3+[1]*58)`."""
    if type(value) is int and value > 0:
        return [int(layer % value == 0) for layer in range(num_layers)]
    if isinstance(value, list) and set(value) <= {0, 1}:
        return value
    text = "".join(map(str, value) if isinstance(value, list) else str(value).split())

    def repeated(match: re.Match[str]) -> str:
        return "+".join([match[1]] * min(int(match[2] or 1), num_layers + 1))[: 10 * num_layers]

    text = re.sub(r"(\[[01,]*\])(?:\*(\d{1,6}))?", repeated, text)
    while (opened := re.sub(r"\(([^()]*)\)(?:\*(\d{1,6}))?", repeated, text)) != text:
        text = opened
    return list(map(int, re.findall("[01]", text))) if re.fullmatch(r"[][01,+]+", text) else None
