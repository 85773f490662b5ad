"""Refuses a Megatron option that contradicts the cell or would do nothing in it.

An option that no rule of `idle` covers is watched, and must be read.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.transformer import TransformerConfig

from runners.backends.megatron.model.config import parallel_settings, sort_options
from runners.backends.megatron.options.kernels import SOFTMAX, WHY_NO_SOFTMAX, watch_softmax
from runners.backends.megatron.options.option_types import typed
from runners.backends.megatron.settings.idle import PIPELINE, ROPE, claims, idle_rules
from runners.backends.megatron.settings.recipe import Schedule
from runners.backends.options import checks as shared
from runners.backends.options.checks import contradiction
from runners.backends.protocol import Setup
from runners.backends.rules.idle import Rule, is_off, matches

_TRAINING = """
    *recompute* *grad* *_dropout *offload* cross_entropy_* distribute_saved_activations overlap_p2p_*
    deallocate_pipeline_outputs num_microbatches_with_partial_* overlap_moe_* ep_overlap_* moe_z_loss_coeff
    moe_input_jitter_eps moe_router_bias_update_rate
"""
# `TransformerConfig` turns these into other fields while it is made, and nothing reads them afterwards.
_ALIASES = """
    moe_layer_recompute moe_router_topk_limited_devices moe_enable_deepep moe_router_padding_for_fp8
    enable_cuda_graph external_cuda_graph
"""


def checked_options(
    setup: Setup, options: Mapping[str, Any], use_transformer_engine: bool, rules: Sequence[Rule] = ()
) -> dict[str, Any]:
    """The options as Megatron needs them. Call this before the model is built, so that its reads are seen."""
    sort_options(options)  # refuses an unknown name
    values = {name: typed(name, value) for name, value in options.items()}
    layout, dtype = _layout_fields(setup), _dtype_fields(setup)
    _refuse_contradictions(setup, values, layout, dtype)
    # A reload runs under another layout, where the saving layout's sizes would be wrong.
    values = {name: value for name, value in values.items() if name not in layout}
    if not setup.is_reloading:
        asked = {name: value for name, value in values.items() if name not in dtype and not is_off(value)}
        _refuse_other_layers(asked, use_transformer_engine)
        asked, on_cpu = claims(setup.cell, asked), setup.device.type == "cpu"
        shared.refuse_idle(asked, [*idle_rules(setup.cell, values, use_transformer_engine, on_cpu), *rules])
        _watch(setup, asked)
    return values


def checked_layer_options(setup: Setup, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a backend that runs Megatron's layers under another engine's schedule and optimizer."""
    parts = sort_options(options)
    reason = "DeepSpeed runs the schedule, the loss and the optimizer"
    schedule = options.keys() & Schedule.model_fields.keys()
    for name in {*parts.ddp, *parts.optimizer, *schedule} - {"params_dtype", "bf16", "fp16"}:
        raise shared.no_effect(name, reason)
    if options.get("recompute_granularity") == "full":
        raise shared.no_effect("recompute_granularity", "pipeline.activation_checkpoint_interval does that")
    unused = " ".join(name for name in parts.model if not matches(name, f"{ROPE} position_* vocab_size"))
    rules = [(f"{PIPELINE} cross_entropy_*", True, reason), (unused, True, "no GPTModel is built")]
    return checked_options(setup, options, False, rules)


def _layout_fields(setup: Setup) -> dict[str, Any]:
    fields = parallel_settings(setup, setup.cell.layout)
    return {name: value for name, value in fields.items() if "parallel" in name}


def _dtype_fields(setup: Setup) -> dict[str, Any]:
    fields = parallel_settings(setup, setup.cell.layout)
    dtypes = dict.fromkeys(("params_dtype", "pipeline_dtype", "autocast_dtype"), setup.dtype)
    return {**dtypes, "bf16": fields["bf16"], "fp16": fields["fp16"]}


def _refuse_contradictions(
    setup: Setup, values: Mapping[str, Any], layout: Mapping[str, Any], dtype: Mapping[str, Any]
) -> None:
    cell = setup.cell
    # Without zero1 in the layout, the option adds to what the layout says and contradicts none of it.
    sharding = {"use_distributed_optimizer": True} if cell.layout.zero else {}
    for name, value in values.items():
        needed = {**layout, **sharding}.get(name, value)
        if value != needed and not (name.endswith("_size") and value in (None, 1) and needed in (None, 1)):
            raise contradiction(name, value, "layout", cell.layout.name)
        if value is not None and value != dtype.get(name, value):
            raise contradiction(name, value, "dtype", cell.dtype.name)


def _refuse_other_layers(asked: Mapping[str, Any], use_transformer_engine: bool) -> None:
    """The backend chooses the layer spec. These two options only describe it, or choose within it."""
    spec = "transformer_engine" if use_transformer_engine else "local"
    if asked.get("transformer_impl", spec) != spec:
        reason = (
            f"the backend builds the {spec} layers. megatron has the local ones, and megatron_te the others"
        )
        raise shared.no_effect("transformer_impl", reason)
    kernel = getattr(asked.get("attention_backend"), "name", "auto")
    if not use_transformer_engine and kernel not in ("auto", "local"):
        raise shared.no_effect("attention_backend", "it chooses among the kernels of megatron_te")


def _watch(setup: Setup, asked: Mapping[str, Any]) -> None:
    options = sort_options(asked)
    for_training = {*options.ddp, *options.optimizer, *(asked.keys() & Schedule.model_fields.keys())}
    for_training |= {name for name in asked if matches(name, _TRAINING)}
    unreached = set() if setup.trains else for_training
    shared.note_unwitnessed(setup, unreached, "no check of the cell trains")
    # Megatron's optimizer may be the only reader of a field that its config shares with another.
    exempt = {*unreached, *options.optimizer, *_ALIASES.split()}
    shared.await_reads(setup, {*options.transformer, *options.ddp} - exempt, "Megatron")
    if SOFTMAX in setup.notes.awaited_options:  # Megatron reads it, and may still take its unfused path
        setup.notes.awaited_options[SOFTMAX] = str(shared.no_effect(SOFTMAX, WHY_NO_SOFTMAX))
        watch_softmax(setup.notes.read_options)
    shared.watch_fields(setup, TransformerConfig, options.transformer.keys() - exempt - {SOFTMAX})
    shared.watch_fields(setup, DistributedDataParallelConfig, options.ddp.keys() - exempt)
