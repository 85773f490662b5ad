"""Shrinks a model that is given by its sizes, with no checkpoint. Each trait and the vocabulary stay."""

from typing import Any

from runners.backends.script.hosting.host import Host
from runners.errors import first_few
from runners.jobs.survey import KEPT_SIZE
from runners.models.miniature.config import HIDDEN_SIZE, MLP_SIZE, NUM_EXPERTS, NUM_HEADS, WINDOW
from runners.notes import not_tested
from runners.traits import OWN

_NUM_LAYERS = KEPT_SIZE**2  # for an interleaved pipeline
# The sizes must be the same in every layout, since the truth is built from those of one rank.
_LIMITS = {
    "num_layers": _NUM_LAYERS,
    "encoder_num_layers": _NUM_LAYERS,
    "hidden_size": HIDDEN_SIZE,
    "ffn_hidden_size": MLP_SIZE,
    "num_attention_heads": NUM_HEADS,
    "num_experts": NUM_EXPERTS,
    "num_moe_experts": NUM_EXPERTS,
    "moe_router_topk": NUM_EXPERTS // 2,
    "moe_ffn_hidden_size": 32,
    "moe_shared_expert_intermediate_size": MLP_SIZE,
}
# These share out the full model's layers among the full number of stages.
_UNEVEN_STAGES = {
    **dict.fromkeys(("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")),
    **dict.fromkeys(("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")),
    "pipeline_model_parallel_layout": None,
    "account_for_embedding_in_pipeline_split": False,
    "account_for_loss_in_pipeline_split": False,
}


def fit_model(host: Host, model: Any) -> None:
    """`model` is Megatron-LM's flags, or a config that has a `TransformerConfig`'s fields."""
    name = host.job.cell.backend.name
    if host.job.cell.model.name == OWN and (sizes := _change(model, _small_sizes(model))):
        host.note(not_tested(f"The model of {name} was cut to a miniature: {first_few(sizes, 8)}."))
    if stages := _change(model, _UNEVEN_STAGES | _virtual_stages(model)):
        host.note(not_tested(f"The pipeline of {name} was cut: {first_few(stages, 8)}."))


def _small_sizes(model: Any) -> dict[str, Any]:
    sizes: dict[str, Any] = {
        name: min(getattr(model, name), limit)
        for name, limit in _LIMITS.items()
        if getattr(model, name, None)
    }
    num_heads, num_groups = model.num_attention_heads, model.num_query_groups
    if not (num_heads and model.hidden_size and model.num_layers):  # Megatron will say which is missing
        return {}
    if num_heads <= NUM_HEADS and model.hidden_size <= HIDDEN_SIZE and model.num_layers <= _NUM_LAYERS:
        return {}
    # Multi-query, multi-head and grouped attention each stay what they are.
    sizes["num_attention_heads"] = NUM_HEADS
    if num_groups and num_groups > 1:
        sizes["num_query_groups"] = NUM_HEADS if num_groups == num_heads else NUM_HEADS // 2
    sizes["hidden_size"] = HIDDEN_SIZE
    # With learned positions the truth is GPT-2, whose heads share out the hidden size.
    has_own_head_size = model.position_embedding_type != "learned_absolute"
    head_size = model.kv_channels or model.hidden_size // num_heads
    sizes["kv_channels"] = head_size if has_own_head_size else HIDDEN_SIZE // NUM_HEADS
    if model.window_size:
        sizes["window_size"] = (min(model.window_size[0], WINDOW - 1), model.window_size[1])
    if isinstance(kinds := model.moe_layer_freq, list):  # the first layer is often the only dense one
        sizes["moe_layer_freq"] = kinds[:1] + kinds[1:][1 - sizes["num_layers"] :]
    return sizes


def _virtual_stages(model: Any) -> dict[str, Any]:
    """An interleaved pipeline stays one, with the fewest chunks."""
    is_pipeline = model.pipeline_model_parallel_size > 1
    counts = "num_virtual_stages_per_pipeline_rank", "virtual_pipeline_model_parallel_size"
    sizes = {name: min(getattr(model, name), KEPT_SIZE) for name in counts if getattr(model, name, None)}
    if getattr(model, "num_layers_per_virtual_pipeline_stage", None):
        sizes["num_layers_per_virtual_pipeline_stage"] = max(1, model.num_layers // KEPT_SIZE**2)
    if getattr(model, "microbatch_group_size_per_vp_stage", None):
        sizes["microbatch_group_size_per_vp_stage"] = None
    return sizes if is_pipeline else dict.fromkeys(sizes)


def _change(model: Any, values: dict[str, Any]) -> list[str]:
    """Returns a description of each change."""
    old = {
        name: getattr(model, name) for name in values if getattr(model, name, values[name]) != values[name]
    }
    for name in old:
        setattr(model, name, values[name])
    return [f"{name} from {value} to {values[name]}" for name, value in old.items() if value is not None]
