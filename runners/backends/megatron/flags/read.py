"""Reads Megatron-LM's flags as one cell's options. Imports no torch."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from runners.backends.megatron.flags import names
from runners.backends.megatron.flags.model import compare_defaults_with_model, compare_with_model
from runners.backends.megatron.flags.parsed import Flag, ParsedFlags
from runners.backends.megatron.flags.schedule import take_schedule
from runners.backends.megatron.settings.translate import expert_tp, find_gaps
from runners.backends.rules import file_options as shared
from runners.backends.rules.idle import is_off
from runners.cell import Cell
from runners.errors import UsageError
from runners.options_file import FileOptions, OptionsFile, Unapplied

_SIZES = {
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel_size": "pp",
    "virtual_pipeline_model_parallel_size": "vp",
    "context_parallel_size": "cp",
    "expert_model_parallel_size": "ep",
    "data_parallel_size": "dp",
}
_VP = "virtual_pipeline_model_parallel_size"
_FSDP = Unapplied(reason="matrix wraps the model in Megatron's DDP", only_in_training=True)
_OTHER_LAYERS = Unapplied(reason="matrix builds the layers of the cell's model")
_QUANTISES = Unapplied(reason="only the layers of megatron_te quantise")
NEEDS_QUANTISING_LAYERS = {
    **dict.fromkeys(("fp8", "fp4", "quant_recipe"), _QUANTISES),
    "activation_func_fp8_input_store": Unapplied(reason="it takes a GPU's fp8", only_in_training=True),
}
# Megatron-LM's own script acts on these, and a config's field does nothing without it.
_UNAPPLIED = {
    **dict.fromkeys(("use_megatron_fsdp", "use_custom_fsdp"), _FSDP),
    **dict.fromkeys(("qk_l2_norm", "is_hybrid_model", "heterogeneous_block_specs"), _OTHER_LAYERS),
    **NEEDS_QUANTISING_LAYERS,
}


def read_flags(cell: Cell, file: OptionsFile) -> FileOptions:
    flags = ParsedFlags(cell.backend.options)
    for flag, value in _listed_flags(file.content):
        _enter(flags, Flag(flag, value, is_conditional=flag in file.conditional))
    has_eps = "adam_eps" in {*flags.entries, *flags.inline, *file.inherited}
    if "lr" in flags.entries and not has_eps and flags.value("optimizer", "adam") == "adam":
        # Use Megatron-LM's eps with the file's learning rate, which would barely move a weight under ours.
        flags.entries["adam_eps"] = Flag("--adam-eps", 1e-8)
    take_schedule(flags, cell)
    _count_virtual_stages(flags, cell)
    flags.give_way_to_inline()
    refusals = [_layout_refusal(flags, cell), _dtype_refusal(flags, cell)]
    if not any(find_gaps(cell.model.traits)):  # otherwise the cell does not run
        compare_defaults_with_model(flags, cell, file.name)
        refusals += [_expert_tp_refusal(flags, cell), compare_with_model(flags, cell)]
    options = {name: entry.settled_value() for name, entry in flags.entries.items()}
    switched_on = [name for name, value in options.items() if not is_off(value)]
    return FileOptions(
        options=options | dict.fromkeys(flags.replaced),
        set_aside=flags.set_aside,
        spellings={name: entry.name for name, entry in flags.entries.items()},
        unapplied={name: _UNAPPLIED[name] for name in switched_on if name in _UNAPPLIED},
        refusal=" ".join(filter(None, refusals)) or None,
        objections=flags.objections,
        notes=tuple(flags.notes),
    )


def _listed_flags(content: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each flag and its value. A YAML file may group them in sections."""
    for key, value in content.items():
        if isinstance(value, dict) and key not in names.SET_ASIDE:
            yield from _listed_flags(value)
        elif value is not None:
            yield key, value


def _enter(flags: ParsedFlags, entry: Flag) -> None:
    """Files the entry under megatron-core's name. A name that no table has is left for the ranks to check."""
    name = entry.name.removeprefix("--").replace("-", "_")
    positive = name if name == "no_rope_freq" else name.removeprefix("no_")
    if reason := names.SET_ASIDE.get(positive):
        flags.unused[name] = entry
        # A variable after a switch may stand for more flags, so it is shown.
        variables = re.findall(r"\$\{?\w*(?:ARG|OPT|FLAG|EXTRA)\w*\}?", str(entry.value), re.IGNORECASE)
        flags.set_aside[" ".join([entry.name, *variables])] = reason
    elif name in names.IMPLIED and isinstance(entry.value, bool):
        flags.set_aside[entry.name] = "the model and the backend already imply it"
    elif name in names.SWITCHES:
        fields = names.SWITCHES[name]
        if not entry.require_switch():
            fields = {"gated_linear_unit": False} if name == "swiglu" else {}
        flags.entries |= {field: entry.with_value(value) for field, value in fields.items()}
    elif name in names.OPPOSITES or positive != name:
        field = names.OPPOSITES.get(name) or names.RENAMED.get(positive, positive)
        flags.entries[field] = entry.with_value(not entry.require_switch())
    elif name in names.LISTS and not isinstance(entry.value, list):
        flags.entries[name] = entry.with_value(str(entry.value).strip("[]").replace(",", " ").split())
    else:
        flags.entries[names.RENAMED.get(name, name)] = entry


def _count_virtual_stages(flags: ParsedFlags, cell: Cell) -> None:
    """The flag gives the layers in a stage of the file's own model, which may be deeper than the cell's."""
    if not (entry := flags.entries.pop("num_layers_per_virtual_pipeline_stage", None)):
        return
    if _VP not in flags.inline:
        layers = flags.entries.get("num_layers")
        pp = flags.entries.get("pipeline_model_parallel_size")
        total = layers.count() if layers else cell.model.traits.num_layers
        total += sum(f"account_for_{end}_in_pipeline_split" in flags.entries for end in ("embedding", "loss"))
        num_stages, rest = divmod(total, entry.count() * (pp.count() if pp else cell.layout.pp))
        if rest and layers and pp:
            raise UsageError(f"{entry} does not divide {total} layers evenly over {pp}.")
        entry = entry.with_value(max(1, num_stages))
    flags.entries[_VP] = entry


def _layout_refusal(flags: ParsedFlags, cell: Cell) -> str | None:
    claims: dict[str, tuple[str, Any]] = {
        part: (str(entry), entry.count())
        for name, part in _SIZES.items()
        if (entry := flags.entries.pop(name, None))
    }
    if entry := flags.entries.pop("sequence_parallel", None):
        if entry.require_switch() and claims.get("tp", ("", cell.layout.tp))[1] == 1:
            flags.set_aside[entry.name] = "Megatron-LM switches it off without tp"
        else:
            claims["sp"] = str(entry), entry.value
    # Where the layout names no ZeRO stage, the flag adds to it, as the inline option does.
    entry = flags.entries.get("use_distributed_optimizer")
    if entry and (not entry.require_switch() or cell.layout.zero):
        claims["zero"] = str(entry), int(entry.value)
    return shared.layout_refusal(cell, claims)


def _dtype_refusal(flags: ParsedFlags, cell: Cell) -> str | None:
    entries = {name: entry for name in ("bf16", "fp16") if (entry := flags.entries.pop(name, None))}
    switches = {name: (str(entry), entry.require_switch()) for name, entry in entries.items()}
    return shared.dtype_refusal(cell, switches)


def _expert_tp_refusal(flags: ParsedFlags, cell: Cell) -> str | None:
    traits = cell.model.traits
    if not (entry := flags.entries.pop("expert_tensor_parallel_size", None)):
        return None
    if not traits.moe_layers:
        flags.set_aside[entry.name] = "the model has no experts"
    elif entry.count() != (size := expert_tp(traits, cell.layout.tp)):
        return (
            f"{entry} contradicts layout={cell.layout.name}, which splits each expert over {size}. "
            "No layout sets that apart from tp, so give options: {expert_tensor_parallel_size: null}."
        )
    return None
