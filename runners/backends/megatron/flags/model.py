"""Holds the Megatron-LM flags that describe a model against the cell's model."""

import math
import re
from typing import Any

from runners.backends.megatron.families import FAMILIES
from runners.backends.megatron.flags.sheet import Sheet
from runners.backends.megatron.settings.gaps import ACTIVATIONS
from runners.backends.megatron.settings.translate import model_settings, transformer_settings
from runners.cell import Cell
from runners.traits import Traits

# A miniature has its own.
_SIZES = """
    num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups group_query_attention
    kv_channels num_moe_experts moe_router_topk moe_ffn_hidden_size moe_shared_expert_intermediate_size
    moe_layer_freq moe_router_num_groups moe_router_group_topk q_lora_rank kv_lora_rank qk_head_dim
    qk_pos_emb_head_dim v_head_dim window_size window_attn_skip_freq original_max_position_embeddings
    linear_attention_freq linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim
    linear_num_key_heads linear_num_value_heads
""".split()  # noqa: SIM905 (a list literal would take thirty lines)
# Without these sizes a model has no such part, so a miniature cannot stand in for a model that has them.
_OF_PARTS = ("num_moe_experts", "window_size", "moe_shared_expert_intermediate_size")
# Megatron-LM does not start without these. A file that lacks one is only a part of a command.
_REQUIRED = ("num_layers", "hidden_size", "num_attention_heads")
# These count layers too, but they are options of the pipeline.
_STAGES = (
    *(
        "num_layers_in_first_pipeline_stage",
        "num_layers_in_last_pipeline_stage",
        "pipeline_model_parallel_layout",
    ),
    *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
)
# With another value the layers have other parameters or parts, so the model's weights may not even load.
_STRUCTURE = (
    *(
        "normalization",
        "gated_linear_unit",
        "activation_func",
        "add_bias_linear",
        "add_qkv_bias",
        "qk_layernorm",
    ),
    *("share_embeddings_and_output_weights", "position_embedding_type", "multi_latent_attention"),
)
# These also say how the router's bias trains, so they stay options even where they agree.
_TRAINING = ("moe_router_enable_expert_bias", "moe_router_bias_update_rate")
# Field: Megatron-LM's default, and the flag that changes it.
_DEFAULTS = {
    "normalization": ("LayerNorm", "--normalization"),
    "layernorm_epsilon": (1e-5, "--norm-epsilon"),
    "gated_linear_unit": (False, "--swiglu"),
    "add_bias_linear": (True, "--disable-bias-linear"),
    "add_qkv_bias": (False, "--add-qkv-bias"),
    "qk_layernorm": (False, "--qk-layernorm"),
    "group_query_attention": (False, "--group-query-attention"),
    "share_embeddings_and_output_weights": (True, "--untie-embeddings-and-output-weights"),
    "position_embedding_type": ("learned_absolute", "--position-embedding-type"),
    "rotary_base": (10000, "--rotary-base"),
    "rotary_percent": (1.0, "--rotary-percent"),
    "rope_scaling": (False, "--use-rope-scaling"),
    "rope_scaling_factor": (8.0, "--rope-scaling-factor"),
    "window_size": (None, "--window-size"),
    "moe_router_pre_softmax": (False, "--moe-router-pre-softmax"),
}


def hold_to_model(sheet: Sheet, cell: Cell) -> str | None:
    """Takes out the flags that only repeat the model. Returns why the others cannot run with it, if so."""
    model, misfits = cell.model, []
    needed = _needed(model.traits)
    for name, entry in list(sheet.entries.items()):
        is_absent_part = name in _OF_PARTS and not needed.get(name)
        if model.miniature and name in (*_SIZES, *_STAGES) and not is_absent_part:
            sheet.put_aside(name, "a miniature has its own sizes")
        elif name in _TRAINING or not (name in needed or name in _SIZES):
            continue
        elif _agrees(name, entry.settled_value(), needed):
            del sheet.entries[name]
        elif name not in needed and not is_absent_part:
            sheet.put_aside(name, "the model has no such part")
        elif model.full_size and _agrees(name, entry.value, _needed(model.full_size)):
            sheet.put_aside(name, "a miniature has its own sizes")
        else:
            difference = f"{entry} differs from {model.name}, which has {name}={needed.get(name)}"
            if name in (*_SIZES, *_STRUCTURE):
                misfits.append(difference)
            else:
                sheet.objections[name] = difference
    return (
        f"{'; '.join(misfits[:3])}. Correct the file, or choose its model with model=." if misfits else None
    )


def hold_defaults_to_model(sheet: Sheet, cell: Cell, file_name: str) -> None:
    """The cell takes from its model what the file leaves out, where Megatron-LM would take its defaults."""
    if "num_layers" not in sheet.entries:  # the file does not set out to describe a model
        return
    needed = _needed(cell.model.full_size or cell.model.traits)
    lacking = {
        name: flag
        for name, (default, flag) in _DEFAULTS.items()
        if name in needed and sheet.value(name) is None and not _agrees(name, default, needed)
    }
    if all(map(sheet.value, _REQUIRED)) and "use_checkpoint_args" not in sheet.unused:
        for name, flag in lacking.items():
            sheet.objections[name] = (
                f"it lacks {flag}, so Megatron-LM would take {name}={_DEFAULTS[name][0]}, "
                f"where {cell.model.name} has {needed[name]}"
            )
    elif lacking:
        sheet.notes.append(
            f"{file_name} lacks {', '.join(lacking.values())}. The cell took the values of "
            f"{cell.model.name}, but with its defaults Megatron-LM would build another model."
        )


def _needed(traits: Traits) -> dict[str, Any]:
    family = FAMILIES[traits.model_type]
    activation = (
        family.constants.get("activation_func") or ACTIVATIONS[traits.config.values[family.activation]]
    )
    return {
        **dict.fromkeys(("gated_linear_unit", "multi_latent_attention"), False),
        "group_query_attention": traits.num_kv_heads < traits.num_heads,
        **transformer_settings(traits),
        **model_settings(traits),
        "activation_func": activation,
    }


def _agrees(name: str, value: Any, needed: dict[str, Any]) -> bool:
    ours = needed.get(name)
    is_unread = {
        "add_qkv_bias": needed["add_bias_linear"],  # which gives every projection a bias
        "group_query_attention": value is True,  # the number of groups is checked by itself
        "ffn_hidden_size": "num_moe_experts" in needed and "moe_layer_freq" not in needed,
        "max_sequence_length": True,
        "moe_router_pre_softmax": needed.get("moe_router_score_function") == "sigmoid",
    }
    if is_unread.get(name):
        return True
    if name == "moe_layer_freq" and "num_moe_experts" in needed:
        return _by_layer(value, needed["num_layers"]) == (ours or [1] * needed["num_layers"])
    if name in ("window_attn_skip_freq", "linear_attention_freq") and isinstance(ours, list):
        if type(value) is int and value > 0:
            return [int((layer + 1) % value != 0) for layer in range(len(ours))] == ours
        return _by_layer(value, len(ours)) == ours
    if name == "window_size" and ours:
        return re.findall(r"-?\d+", str(value)) == list(map(str, ours))
    if name in ("seq_len_interpolation_factor", "moe_router_topk_scaling_factor"):
        value, ours = value or 1, ours or 1
    if type(value) in (int, float) and type(ours) in (int, float):
        return math.isclose(value, ours or 0, rel_tol=1e-7)
    return bool(value == ours or not (value or ours))


def _by_layer(value: Any, num_layers: int) -> list[int] | None:
    """Reads "every nth layer", a list, or a sum of repeated lists such as `([0]*3+[1]*58)`."""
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
