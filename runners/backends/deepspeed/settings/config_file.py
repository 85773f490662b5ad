"""Reads a team's `ds_config.json` as one cell's options. Imports no torch."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from runners.backends.rules import file_options as shared
from runners.backends.rules.file_options import FROM_INPUT, NO_BEARING
from runners.base.dotted import flattened, is_within, value_at, without_paths
from runners.cell import Cell
from runners.options_file import FileOptions, OptionsFile, Unapplied

_BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_LOGGING = ("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state")
_COMMENTS = ("_", "//", "#", "comment", "$schema")
# These are switched off and not removed, so that DeepSpeed still refuses a misspelt key in them.
_MONITORS = ("tensorboard", "wandb", "csv_monitor", "comet", "flops_profiler", "comms_logger", "autotuning")
LAYOUT_OPTIONS = {
    "tensor_parallel.autotp_size": "tp",
    "tensor_parallel.tp.tp_size": "tp",
    "pipeline.stages": "pp",
    "data_parallel_size": "dp",
    "expert_parallel.autoep_size": "ep",
    "sequence_parallel_size": "cp",
}
STAGE = "zero_optimization.stage"
_COMPRESSIONS = """
    weight_quantization activation_quantization sparse_pruning row_pruning head_pruning channel_pruning
"""
_NO_COMPRESSION = Unapplied(reason="matrix compresses no layer")
# The engine takes these, but they act only through a call that the training script makes.
_UNAPPLIED = {
    "compile.deepcompile": Unapplied(reason="matrix does not compile the engine"),
    "data_efficiency.data_routing.random_ltd.enabled": Unapplied(
        reason="matrix does not convert the layers to drop tokens", only_in_training=True
    ),
    # Later releases refuse these.
    **{
        f"compression_training.{kind}.shared_parameters.enabled": _NO_COMPRESSION
        for kind in _COMPRESSIONS.split()
    },
    "compression_training.layer_reduction.enabled": _NO_COMPRESSION,
    "sparse_attention.mode": Unapplied(reason="matrix does not replace the attention"),
    "progressive_layer_drop.enabled": Unapplied(reason="the model drops no layer", only_in_training=True),
}


def read_config_file(cell: Cell, file: OptionsFile) -> FileOptions:
    shared.require_no_flags(file, "DeepSpeed's JSON")
    options = copy.deepcopy(file.content)
    inline = cell.backend.options
    if "bfloat16" in options and "bf16" not in options:  # its former name, which DeepSpeed still takes
        options["bf16"] = options.pop("bfloat16")
    set_aside = dict(_set_aside(options, cell))
    # What the inline options replace makes no claim on the cell.
    claims = {path: value for path, value in flattened(options) if not _is_replaced(path, inline)}
    claims = {path: value for path, value in claims.items() if value not in (None, "auto")}
    switches = {
        path.removesuffix(".enabled"): (f"{path}: {str(claims[path]).lower()}", claims[path])
        for path in ("bf16.enabled", "fp16.enabled")
        if claims.get(path) in (True, False)
    }
    refusals = shared.layout_refusal(cell, _layout_claims(cell, claims)), shared.dtype_refusal(cell, switches)
    if value_at(options, STAGE) in (cell.layout.zero, "auto") and not _is_replaced(STAGE, inline):
        # It only repeats the layout, and the known faults without ZeRO hold where no option names a stage.
        del options["zero_optimization"]["stage"]
    notes = tuple(_shorten_warmup(options, claims, cell))
    # With no `optimizer` section the cell brings torch's, which DeepSpeed offloads only if it is told to.
    offloads = dict(flattened(options)).get("zero_optimization.offload_optimizer.device") in ("cpu", "nvme")
    is_settled = {"optimizer", "zero_force_ds_cpu_optimizer"} & {*options, *inline}
    forcing = {"zero_force_ds_cpu_optimizer": False} if offloads and not is_settled else {}
    return FileOptions(
        options=options | forcing,
        set_aside=set_aside,
        spellings={path: path for path, _ in flattened(options)},
        unapplied=dict(_unapplied(claims)),
        refusal=" ".join(filter(None, refusals)) or None,
        notes=notes,
    )


def _set_aside(options: dict[str, Any], cell: Cell) -> Iterator[tuple[str, str]]:
    """Yield each entry that the cell does not use, with the reason, and remove it or switch it off."""
    for key, value in list(options.items()):
        if key in _BATCH or key in _LOGGING or key.startswith(_COMMENTS):
            del options[key]
            yield key, FROM_INPUT if key in _BATCH else NO_BEARING
        elif not isinstance(value, dict):
            continue
        elif key in _MONITORS:
            options[key] = without_paths(value, ["api_key"]) | {"enabled": False}
            yield key, NO_BEARING
        elif key == "amp" and value.get("enabled") in (None, False, "auto"):
            del options[key]
            yield key, "it is not switched on"
        elif key in ("bf16", "fp16") and key != cell.dtype.name:
            yield key, f"the dtype is not {key}"


def _unapplied(values: Mapping[str, Any]) -> Iterator[tuple[str, Unapplied]]:
    for path, value in values.items():
        keys = path.split(".")
        switches = [f"{'.'.join(keys[:depth])}.enabled" for depth in range(1, len(keys))]
        if value and path in _UNAPPLIED and all(values.get(switch, True) for switch in switches):
            yield path, _UNAPPLIED[path]


def _layout_claims(cell: Cell, values: Mapping[str, Any]) -> dict[str, tuple[str, int]]:
    claims = {
        part: (f"{path}: {values[path]}", shared.whole_number(path, values[path], least=0) or 1)
        for path, part in LAYOUT_OPTIONS.items()
        if path in values
    }
    if STAGE in values:
        stage = shared.whole_number(STAGE, values[STAGE], least=0)
        # As with inline options: one rank may run any stage, and stage 1 leaves a layout as it is.
        if cell.layout.zero or (stage > 1 and cell.layout.num_ranks > 1):
            claims["zero"] = f"{STAGE}: {stage}", stage
    return claims


def _shorten_warmup(options: dict[str, Any], values: Mapping[str, Any], cell: Cell) -> Iterator[str]:
    """Shorten a slow linear warm-up, and yield a note. The default, logarithmic one rises fast enough."""
    path = "scheduler.params.warmup_num_steps"
    rate = values.get("optimizer.params.lr", cell.recipe.lr)
    is_linear = values.get("scheduler.params.warmup_type") == "linear"
    if is_linear and shared.is_too_slow(values.get(path), values.get("scheduler.params.warmup_max_lr", rate)):
        options["scheduler"]["params"]["warmup_num_steps"] = shared.SHORT_WARMUP
        yield shared.short_warmup_note(cell, f"{path}: {values[path]}")


def _is_replaced(path: str, inline: Mapping[str, Any]) -> bool:
    return any(is_within(path, inline_path) for inline_path, _ in flattened(inline))
