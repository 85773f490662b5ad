"""Refuses a DeepSpeed option that contradicts the cell or would do nothing in it."""

from collections.abc import Mapping
from typing import Any

from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

from runners.backends import options as shared
from runners.backends.file_effects import list_idle
from runners.backends.options import Rule, contradiction, flattened, matches
from runners.backends.protocol import Setup
from runners.errors import unknown

# The sections that say what the update is. The truth follows them, and the training checks judge them.
RECIPE_SECTIONS = ("optimizer", "scheduler", "gradient_clipping")
# DeepSpeed copies any key of `pipeline`, and later looks up only these.
_PIPELINE_KEYS = (
    *("stages", "partition", "seed_layers", "activation_checkpoint_interval", "use_reentrant"),
    *("pipe_partitioned", "grad_partitioned"),
)
_STAGE_3 = """
    stage3_* offload_param.* cpu_offload_param sub_group_size prefetch_bucket_size *_persistence_threshold
    max_live_parameters max_reuse_distance gather_16bit_* module_granularity_threshold allgather_sequential
    use_all_reduce_for_fetch_params zero_hpz_* zero_quantized_* memory_efficient_linear leaf_module.*
"""
_STAGES_1_AND_2 = "allgather_partitions allgather_bucket_size round_robin_gradients use_multi_rank_*"
_DYNAMIC_SCALE = "fp16.initial_scale_power fp16.loss_scale_window fp16.*hysteresis fp16.min_loss_scale"
_SWITCHED = (
    *("torch_autocast", "hybrid_engine", "expert_parallel", "autotuning", "flops_profiler", "comms_logger"),
    *("tensorboard", "wandb", "csv_monitor", "comet"),
)
# A forward pass does not reach these.
_TRAINING = """
    *grad* *communication_data_type fp16.* bf16.* pipeline.activation_* pipeline.use_reentrant checkpoint.*
    *.reduce_* *.allgather_[pb]* *.overlap_comm *.offload_optimizer.* *.sub_group_size *.use_multi_rank_*
"""


def checked_options(
    setup: Setup, options: Mapping[str, Any], ours: Mapping[str, Any], is_pipeline: bool
) -> dict[str, Any]:
    """The options to lay over `ours`, the config that the cell gives."""
    for name, value in options.items():
        if name not in RECIPE_SECTIONS:
            shared.require_type_of({} if name == "pipeline" else ours.get(name), name, _unless_auto(value))
    _refuse_unknown_keys(options)
    fixed = _fixed_by_cell(setup, ours)
    values = dict(flattened({name: options[name] for name in options if name not in RECIPE_SECTIONS}))
    if not setup.is_reloading:
        _refuse_contradictions(setup, values, fixed)
        # A section that is switched off, or left for the dtype to switch, makes no claim with its other keys.
        asked = {
            path: value
            for path, value in values.items()
            if path not in fixed and path != "zero_optimization.stage"
            if values.get(f"{path.rpartition('.')[0]}.enabled", True) not in (False, "auto")
        }
        given = {path: value for path, value in asked.items() if value != "auto"}
        rules = _idle_rules(setup, values, is_pipeline)
        # Those of an `options_file` still go to DeepSpeed, which refuses a misspelt key among them.
        idle = list_idle(setup, given, [*rules, *_offload_rules(values)])
        shared.refuse_idle({path: given[path] for path in given if path not in idle}, rules)
        shared.note_unwitnessed(setup, asked.keys() - given.keys(), "`auto` leaves the default")
        if not setup.trains:
            unreached = (path for path in given.keys() - idle if matches(path, _TRAINING))
            shared.note_unwitnessed(setup, unreached, "no check of the cell trains")
    # The cell's value stands for `auto`, as the Trainer's arguments do, and under the layout of a reload.
    left_to_cell = {path for path, _ in flattened(ours) if values.get(path) == "auto"}
    return _without(options, {*fixed, *left_to_cell})


def _unless_auto(value: Any) -> Any:
    return None if value == "auto" else value


def _without(options: Mapping[str, Any], paths: set[str], prefix: str = "") -> dict[str, Any]:
    return {
        key: _without(value, paths, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in options.items()
        if f"{prefix}{key}" not in paths
    }


def _refuse_unknown_keys(options: Mapping[str, Any]) -> None:
    """Check the sections where a watch misses a misspelt key. ZeRO's drops any key set to `auto`."""
    fields = DeepSpeedZeroConfig.model_fields
    zero_keys = [*fields, *(field.alias for field in fields.values() if field.alias)]
    for section, keys in {"pipeline": _PIPELINE_KEYS, "zero_optimization": zero_keys}.items():
        for key, value in (options.get(section) or {}).items():
            if key not in keys:
                raise unknown("DeepSpeed option", f"{section}.{key}", [f"{section}.{each}" for each in keys])
            if key in ("seed_layers", "use_reentrant"):
                shared.require_type_of(True, f"{section}.{key}", value)


def _fixed_by_cell(setup: Setup, ours: Mapping[str, Any]) -> dict[str, tuple[str, tuple[Any, ...]]]:
    """The options that only repeat a setting, each with that setting and the values that agree with it."""
    layout, dtype = setup.cell.layout, setup.cell.dtype
    rows, num_microbatches = ours["train_micro_batch_size_per_gpu"], setup.num_microbatches
    tp = (layout.tp,) if layout.tp > 1 else (0, 1)
    return {
        **({"zero_optimization.stage": ("layout", (layout.zero,))} if layout.zero else {}),
        "tensor_parallel.autotp_size": ("layout", tp),
        "tensor_parallel.tp.tp_size": ("layout", tp),
        "sequence_parallel_size": ("layout", (layout.cp,)),
        "data_parallel_size": ("layout", (layout.dp,)),
        "expert_parallel.autoep_size": ("layout", (layout.ep,)),
        "pipeline.stages": ("layout", (layout.pp,)),
        "bf16.enabled": ("dtype", (ours["bf16"]["enabled"],)),
        "fp16.enabled": ("dtype", (ours["fp16"]["enabled"],)),
        "data_types.param_dtype": ("dtype", _names_of_dtype(dtype.name, dtype.torch_name)),
        "gradient_accumulation_steps": ("microbatches", (num_microbatches,)),
        "train_micro_batch_size_per_gpu": ("batch_size", (rows,)),
        "train_batch_size": ("batch_size", (rows * num_microbatches * layout.dp,)),
    }


def _names_of_dtype(name: str, torch_name: str) -> tuple[str, ...]:
    return name, torch_name, f"torch.{torch_name}"


def _refuse_contradictions(
    setup: Setup, values: Mapping[str, Any], fixed: Mapping[str, tuple[str, tuple[Any, ...]]]
) -> None:
    layout, dtype = setup.cell.layout, setup.cell.dtype
    chosen = {
        "layout": layout.name,
        "dtype": dtype.name,
        "microbatches": str(setup.num_microbatches),
        "batch_size": str(len(setup.batch.rows)),
    }
    limited = dict(fixed)
    if layout.dp * layout.cp > 1:
        # Stage 1 leaves every rank its whole weights and gradients, and is the way round some known faults.
        limited.setdefault("zero_optimization.stage", ("layout", (0, 1)))
    if values.get("torch_autocast.enabled") and dtype.num_bytes == 4:
        limited["torch_autocast.enabled"] = ("dtype", (False,))
    elif values.get("torch_autocast.enabled"):
        limited["torch_autocast.dtype"] = ("dtype", _names_of_dtype(dtype.name, dtype.torch_name))
    for path, (setting, agreeing) in limited.items():
        if (value := values.get(path)) not in (*agreeing, None, "auto"):
            raise contradiction(path, value, setting, chosen[setting])


def _offload_rules(values: Mapping[str, Any]) -> list[Rule]:
    sections = "zero_optimization.offload_param", "zero_optimization.offload_optimizer"
    return [
        (f"{name}.*", values.get(f"{name}.device") in (None, "none", "auto"), "nothing is offloaded")
        for name in sections
    ]


def _idle_rules(setup: Setup, values: Mapping[str, Any], is_pipeline: bool) -> list[Rule]:
    layout, torch_name = setup.cell.layout, setup.cell.dtype.torch_name
    stage = layout.zero or _unless_auto(values.get("zero_optimization.stage")) or 0
    uses_nvme = "nvme" in (
        values.get(f"zero_optimization.offload_{what}.device") for what in ("param", "optimizer")
    )

    def of_zero(patterns: str) -> str:
        return " ".join(f"zero_optimization.{pattern}" for pattern in patterns.split())

    return [
        ("zero_optimization.*", stage == 0, "the layout has no ZeRO stage"),
        (of_zero(_STAGE_3), stage != 3, "only ZeRO stage 3 uses it"),
        (of_zero(_STAGES_1_AND_2), stage == 3, "ZeRO stage 3 does not use it"),
        (of_zero("overlap_comm"), is_pipeline, "DeepSpeed's pipeline switches it off"),
        ("fp16.*", torch_name != "float16", "the dtype is not fp16"),
        ("bf16.*", torch_name != "bfloat16", "the dtype is not bf16"),
        (
            _DYNAMIC_SCALE,
            values.get("fp16.loss_scale") != 0,
            "the scale is fixed unless fp16.loss_scale is 0",
        ),
        *(
            (f"{name}.*", not values.get(f"{name}.enabled"), f"{name}.enabled is not set")
            for name in _SWITCHED
        ),
        ("vocabulary_size", True, "DeepSpeed uses it only for a warning"),
        ("pipeline.*", not is_pipeline, "the layout has no pp"),
        ("pipeline.partition pipeline.seed_layers", True, "DeepSpeed never looks it up"),
        ("pipeline.*_partitioned", layout.tp == 1, "the layout has no tp"),
        ("tensor_parallel.*", layout.tp == 1 or is_pipeline, "AutoTP does not run in it"),
        ("seq_parallel_*", layout.cp == 1, "the layout has no cp"),
        ("expert_parallel.*", not setup.traits.moe_layers, "the model has no experts"),
        ("aio.*", not uses_nvme, "nothing is offloaded to NVMe"),
        ("activation_checkpointing.*", True, "only `deepspeed.checkpointing.configure` applies it"),
        ("compile.*", True, "the engine is not compiled"),
        ("data_efficiency.* dataloader_drop_last", True, "the batch does not come from DeepSpeed's loader"),
    ]
