"""Compares the Megatron-LM flags that describe a model with the cell's model."""

from typing import Any

from runners.backends.megatron.flags.parsed import ParsedFlags
from runners.backends.megatron.settings.fields import agrees, is_unread
from runners.backends.megatron.settings.translate import needed_fields
from runners.backends.rules.idle import matches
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
"""
# Without these sizes a model has no such part, so a miniature cannot stand in for a model that has them.
_OF_PARTS = ("num_moe_experts", "window_size", "moe_shared_expert_intermediate_size")
# A model needs no value for these where the plain one holds. Any other value changes the part on the right.
_CHANGES_A_PART = {
    "moe_layer_freq": "num_moe_experts",
    "moe_router_num_groups": "num_moe_experts",
    "window_attn_skip_freq": "window_size",
    "q_lora_rank": "multi_latent_attention",
}
# Megatron-LM does not start without these. A file that lacks one is only a part of a command.
_REQUIRED = ("num_layers", "hidden_size", "num_attention_heads")
# These count layers too, but they are options of the pipeline.
_STAGES = """
    num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage pipeline_model_parallel_layout
    account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split
"""
# With another value the layers have other parameters or parts, so the model's weights may not even load.
_STRUCTURE = """
    normalization gated_linear_unit activation_func add_bias_linear add_qkv_bias qk_layernorm
    share_embeddings_and_output_weights position_embedding_type multi_latent_attention
"""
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


def changes_parameters(field: str) -> bool:
    return matches(field, _SIZES + _STRUCTURE)


def compare_with_model(flags: ParsedFlags, cell: Cell) -> str | None:
    """Takes out the flags that only repeat the model. Returns why the others cannot run with it, if so."""
    model = cell.model
    misfits = []
    needed = _needed(model.traits)
    for name, entry in list(flags.entries.items()):
        is_absent_part = name in _OF_PARTS and not needed.get(name)
        if model.miniature and matches(name, _SIZES + _STAGES) and not is_absent_part:
            flags.put_aside(name, reason="a miniature has its own sizes")
        elif name in _TRAINING or not (name in needed or matches(name, _SIZES)):
            continue
        elif _agrees(name, entry.settled_value(), needed):
            del flags.entries[name]
        elif name not in needed and not is_absent_part and not needed.get(_CHANGES_A_PART.get(name, "")):
            flags.put_aside(name, reason="the model has no such part")
        elif model.full_size and _agrees(name, entry.value, _needed(model.full_size)):
            flags.put_aside(name, reason="a miniature has its own sizes")
        else:
            difference = f"{entry} differs from {model.name}, which has {name}={needed.get(name)}"
            if changes_parameters(name):
                misfits.append(difference)
            else:
                flags.objections[name] = difference
    if not misfits:
        return None
    return f"{'; '.join(misfits[:3])}. Correct the file, or choose its model with model=."


def compare_defaults_with_model(flags: ParsedFlags, cell: Cell, file_name: str) -> None:
    """The cell takes from its model what the file leaves out, where Megatron-LM would take its defaults."""
    if "num_layers" not in flags.entries:  # the file does not set out to describe a model
        return
    needed = _needed(cell.model.full_size or cell.model.traits)
    lacking = {
        name: flag
        for name, (default, flag) in _DEFAULTS.items()
        if name in needed and flags.value(name) is None and not _agrees(name, default, needed)
    }
    if all(map(flags.value, _REQUIRED)) and "use_checkpoint_args" not in flags.unused:
        for name, flag in lacking.items():
            flags.objections[name] = (
                f"it lacks {flag}, so Megatron-LM would take {name}={_DEFAULTS[name][0]}, "
                f"where {cell.model.name} has {needed[name]}"
            )
    elif lacking:
        flags.notes.append(
            f"{file_name} lacks {', '.join(lacking.values())}. The cell took the values of "
            f"{cell.model.name}, but with its defaults Megatron-LM would build another model."
        )


def _needed(traits: Traits) -> dict[str, Any]:
    return {
        "gated_linear_unit": False,
        "multi_latent_attention": False,
        "group_query_attention": traits.num_kv_heads < traits.num_heads,
        **needed_fields(traits),
    }


def _agrees(name: str, value: Any, needed: dict[str, Any]) -> bool:
    if name == "group_query_attention" and value is True:
        return True  # the number of groups is checked by itself
    if name == "moe_router_pre_softmax" and needed.get("moe_router_score_function") == "sigmoid":
        return True
    return is_unread(name, needed) or agrees(name, value, needed, rel_tol=1e-7)  # people round in a flag
