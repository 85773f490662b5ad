"""Refuses a DeepSpeed option that contradicts the cell or would do nothing in it."""

from collections.abc import Mapping
from typing import Any

from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

from runners.backends.deepspeed.settings.config_file import LAYOUT_OPTIONS, STAGE
from runners.backends.deepspeed.settings.idle import claims, file_rules, idle_rules, unless_auto
from runners.backends.options.idle import apply_idle_rules, note_unwitnessed
from runners.backends.options.refusals import contradiction, require_type_of
from runners.backends.protocol import Setup
from runners.backends.rules.idle import matches
from runners.base.dotted import flattened, without_paths
from runners.errors import unknown

# The sections that say what the update is. The truth follows them, and the training checks judge them.
RECIPE_SECTIONS = ("optimizer", "scheduler", "gradient_clipping")
# DeepSpeed copies any key of `pipeline`, and later looks up only these.
_PIPELINE_KEYS = """
    stages partition seed_layers activation_checkpoint_interval use_reentrant
    pipe_partitioned grad_partitioned
"""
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
            require_type_of({} if name == "pipeline" else ours.get(name), name, unless_auto(value))
    _refuse_unknown_keys(options)
    fixed = _fixed_by_cell(setup, ours)
    values = dict(flattened(without_paths(options, RECIPE_SECTIONS)))
    if not setup.is_reloading:
        _refuse_contradictions(setup, values, fixed)
        asked = without_paths(claims(values), fixed)
        given = {path: value for path, value in asked.items() if value != "auto"}
        rules = idle_rules(setup.cell, values, is_pipeline)
        # Those of an `options_file` still go to DeepSpeed, which refuses a misspelt key among them.
        idle = apply_idle_rules(setup, given, rules, file_rules(values))
        note_unwitnessed(setup, asked.keys() - given.keys(), "`auto` leaves the default")
        if not setup.trains:
            unreached = (path for path in given.keys() - idle if matches(path, _TRAINING))
            note_unwitnessed(setup, unreached, "no check of the cell trains")
    # The cell's value stands for `auto`, as the Trainer's arguments do, and under the layout of a reload.
    left_to_cell = {path for path, _ in flattened(ours) if values.get(path) == "auto"}
    return without_paths(options, {*fixed, *left_to_cell})


def _refuse_unknown_keys(options: Mapping[str, Any]) -> None:
    """Check the sections where a watch misses a misspelt key. ZeRO's drops any key set to `auto`."""
    fields = DeepSpeedZeroConfig.model_fields
    zero_keys = [*fields, *(field.alias for field in fields.values() if field.alias)]
    for section, keys in {"pipeline": _PIPELINE_KEYS.split(), "zero_optimization": zero_keys}.items():
        for key, value in (options.get(section) or {}).items():
            if key not in keys:
                raise unknown("DeepSpeed option", f"{section}.{key}", [f"{section}.{name}" for name in keys])
            if key in ("seed_layers", "use_reentrant"):
                require_type_of(True, f"{section}.{key}", value)


def _fixed_by_cell(setup: Setup, ours: Mapping[str, Any]) -> dict[str, tuple[str, tuple[Any, ...]]]:
    """The options that only repeat a setting, each with that setting and the values that agree with it."""
    layout = setup.cell.layout
    rows = ours["train_micro_batch_size_per_gpu"]
    sizes = {path: getattr(layout, part) for path, part in LAYOUT_OPTIONS.items()}
    if layout.zero:
        sizes = {STAGE: layout.zero} | sizes
    # For tensor parallelism, 0 also means none.
    no_tp = [path for path, part in LAYOUT_OPTIONS.items() if part == "tp" and layout.tp == 1]
    return {
        **{path: ("layout", (0, 1) if path in no_tp else (size,)) for path, size in sizes.items()},
        "bf16.enabled": ("dtype", (ours["bf16"]["enabled"],)),
        "fp16.enabled": ("dtype", (ours["fp16"]["enabled"],)),
        "data_types.param_dtype": ("dtype", _names_of_dtype(setup)),
        "gradient_accumulation_steps": ("microbatches", (setup.num_microbatches,)),
        "train_micro_batch_size_per_gpu": ("batch_size", (rows,)),
        "train_batch_size": ("batch_size", (rows * setup.num_microbatches * layout.dp,)),
    }


def _names_of_dtype(setup: Setup) -> tuple[str, ...]:
    return setup.cell.dtype.name, setup.cell.dtype.torch_name, f"torch.{setup.cell.dtype.torch_name}"


def _refuse_contradictions(
    setup: Setup, values: Mapping[str, Any], fixed: Mapping[str, tuple[str, tuple[Any, ...]]]
) -> None:
    layout = setup.cell.layout
    dtype = setup.cell.dtype
    chosen = {
        "layout": layout.name,
        "dtype": dtype.name,
        "microbatches": str(setup.num_microbatches),
        "batch_size": str(len(setup.batch.rows)),
    }
    limited = dict(fixed)
    if layout.dp * layout.cp > 1:
        # Stage 1 leaves every rank its whole weights and gradients, and avoids some known faults.
        limited.setdefault(STAGE, ("layout", (0, 1)))
    if values.get("torch_autocast.enabled") and dtype.num_bytes == 4:
        limited["torch_autocast.enabled"] = ("dtype", (False,))
    elif values.get("torch_autocast.enabled"):
        limited["torch_autocast.dtype"] = ("dtype", _names_of_dtype(setup))
    for path, (setting, agreeing) in limited.items():
        if (value := values.get(path)) not in (*agreeing, None, "auto"):
            raise contradiction(path, value, setting, chosen[setting])
