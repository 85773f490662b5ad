"""Refuses a Megatron option that contradicts the cell or would do nothing in it.

An option that no rule of `settings/idle.py` covers is watched, and must be read.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.transformer import TransformerConfig

from runners.backends.megatron.flags.names import unknown_flag
from runners.backends.megatron.model.config import dtype_settings, layout_settings, option_names, sort_options
from runners.backends.megatron.options.kernels import SOFTMAX, WHY_NO_SOFTMAX, watch_softmax
from runners.backends.megatron.options.option_types import typed
from runners.backends.megatron.settings import idle
from runners.backends.options import idle as effects
from runners.backends.options.refusals import contradiction, no_effect
from runners.backends.protocol import Setup
from runners.backends.rules.idle import Rule, matches
from runners.base.dotted import without_paths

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


def without_idle_flags(setup: Setup, layer_spec: str) -> Setup:
    """Take out the flags of an `options_file` that the installed Megatron cannot act on in this cell."""
    spellings = effects.file_spellings(setup)
    if not spellings:
        return setup
    known = option_names()
    for name, flag in spellings.items():
        if name not in known:
            raise unknown_flag(flag, known)
    on_cpu = setup.device.type == "cpu"
    while True:  # taking one out can leave another idle
        options = setup.options
        flags = {name: options[name] for name in spellings if name in options}
        rules = idle.idle_rules(setup.cell, options, layer_spec, on_cpu)
        rules += idle.layer_spec_rules(options, layer_spec)
        for_file = idle.file_rules(setup.cell, options, layer_spec, on_cpu)
        taken_out = effects.apply_idle_rules(setup, flags, rules, for_file)
        if not taken_out:
            return setup
        setup = setup.with_options(without_paths(options, taken_out))


def checked_options(
    setup: Setup, options: Mapping[str, Any], layer_spec: str, more_rules: Sequence[Rule] = ()
) -> dict[str, Any]:
    """The options as Megatron needs them. Call this before the model is built, so that its reads are seen."""
    sort_options(options)  # refuses an unknown name
    values = {name: typed(name, value) for name, value in options.items()}
    layout = layout_settings(setup.traits, setup.cell.layout)
    dtype = dtype_settings(setup.dtype) | {"autocast_dtype": setup.dtype}
    _refuse_contradictions(setup, values, layout, dtype)
    # A reload runs under another layout, where the saving layout's sizes would be wrong.
    values = without_paths(values, layout)
    if not setup.is_reloading:
        effects.apply_idle_rules(setup, values, idle.layer_spec_rules(options, layer_spec))
        asked = idle.claims(setup.cell, without_paths(values, dtype))
        rules = idle.idle_rules(setup.cell, values, layer_spec, on_cpu=setup.device.type == "cpu")
        effects.apply_idle_rules(setup, asked, [*rules, *more_rules])
        _watch(setup, asked)
    return values


def checked_layer_options(setup: Setup, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a backend that runs Megatron's layers under another engine's schedule and optimizer."""
    parts = sort_options(options)
    reason = "DeepSpeed runs the schedule, the loss and the optimizer"
    if for_training := parts.for_training - {"params_dtype", "bf16", "fp16"}:
        raise no_effect(min(for_training), reason)
    if options.get("recompute_granularity") == "full":
        raise no_effect("recompute_granularity", "pipeline.activation_checkpoint_interval does that")
    unused = " ".join(name for name in parts.model if not matches(name, f"{idle.ROPE} position_* vocab_size"))
    rules = [(f"{idle.PIPELINE} cross_entropy_*", True, reason), (unused, True, "no GPTModel is built")]
    return checked_options(setup, options, idle.LOCAL, rules)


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


def _watch(setup: Setup, asked: Mapping[str, Any]) -> None:
    options = sort_options(asked)
    for_training = options.for_training | {name for name in asked if matches(name, _TRAINING)}
    unreached = set() if setup.trains else for_training
    effects.note_unwitnessed(setup, unreached, "no check of the cell trains")
    # Megatron's optimizer may be the only reader of a field that its config shares with another.
    exempt = {*unreached, *options.optimizer, *_ALIASES.split()}
    effects.await_reads(setup, {*options.transformer, *options.ddp} - exempt, "Megatron")
    if SOFTMAX in setup.notes.awaited_options:  # Megatron reads it, and may still take its unfused path
        setup.notes.awaited_options[SOFTMAX] = str(no_effect(SOFTMAX, WHY_NO_SOFTMAX))
        watch_softmax(setup.notes.read_options)
    effects.watch_fields(setup, TransformerConfig, options.transformer.keys() - exempt - {SOFTMAX})
    effects.watch_fields(setup, DistributedDataParallelConfig, options.ddp.keys() - exempt)
