"""Reads Megatron-LM's flags as one cell's options. Imports no torch."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from runners.backends.megatron.flags import names
from runners.backends.megatron.flags.model import hold_defaults_to_model, hold_to_model
from runners.backends.megatron.flags.schedule import take_schedule
from runners.backends.megatron.flags.sheet import Entry, Sheet
from runners.backends.megatron.settings.gaps import find_gaps
from runners.backends.megatron.settings.translate import expert_tp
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
    sheet = Sheet(cell.backend.options)
    for flag, value in _flags(file.content):
        _enter(sheet, Entry(flag, value, is_conditional=flag in file.conditional))
    if "lr" in sheet.entries and "adam_eps" not in {*sheet.entries, *sheet.inline, *file.inherited}:
        _take_usual_eps(sheet)
    take_schedule(sheet, cell)
    _count_virtual_stages(sheet, cell)
    sheet.give_way_to_inline()
    refusals = [_layout_refusal(sheet, cell), _dtype_refusal(sheet, cell)]
    if not any(find_gaps(cell.model.traits)):  # otherwise the cell does not run
        hold_defaults_to_model(sheet, cell, file.name)
        refusals += [_expert_tp_refusal(sheet, cell), hold_to_model(sheet, cell)]
    for entry in sheet.entries.values():
        entry.require_settled()
    switched_on = [name for name, entry in sheet.entries.items() if not is_off(entry.value)]
    return FileOptions(
        options={name: entry.value for name, entry in sheet.entries.items()} | dict.fromkeys(sheet.replaced),
        set_aside=sheet.set_aside,
        spellings={name: entry.flag for name, entry in sheet.entries.items()},
        unapplied={name: _UNAPPLIED[name] for name in switched_on if name in _UNAPPLIED},
        refusal=" ".join(filter(None, refusals)) or None,
        objections=sheet.objections,
        notes=tuple(sheet.notes),
    )


def _flags(content: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A YAML file may group its flags in sections."""
    for key, value in content.items():
        if isinstance(value, dict) and key not in names.SET_ASIDE:
            yield from _flags(value)
        elif value is not None:
            yield key, value


def _enter(sheet: Sheet, entry: Entry) -> None:
    """Files the entry under megatron-core's name. A name that no table has is left for the ranks to check."""
    name = entry.flag.removeprefix("--").replace("-", "_")
    positive = name if name == "no_rope_freq" else name.removeprefix("no_")
    if reason := names.SET_ASIDE.get(positive):
        sheet.unused[name] = entry
        # A variable after a switch may stand for more flags, so it is shown.
        variables = re.findall(r"\$\{?\w*(?:ARG|OPT|FLAG|EXTRA)\w*\}?", str(entry.value), re.IGNORECASE)
        sheet.set_aside[" ".join([entry.flag, *variables])] = reason
    elif name in names.IMPLIED and isinstance(entry.value, bool):
        sheet.set_aside[entry.flag] = "the model and the backend already imply it"
    elif name in names.SWITCHES:
        fields = names.SWITCHES[name]
        if not entry.require_switch():
            fields = {"gated_linear_unit": False} if name == "swiglu" else {}
        sheet.entries |= {field: entry.giving(value) for field, value in fields.items()}
    elif name in names.OPPOSITES or positive != name:
        field = names.OPPOSITES.get(name) or names.RENAMED.get(positive, positive)
        sheet.entries[field] = entry.giving(not entry.require_switch())
    elif name in names.LISTS and not isinstance(entry.value, list):
        sheet.entries[name] = entry.giving(str(entry.value).strip("[]").replace(",", " ").split())
    else:
        sheet.entries[names.RENAMED.get(name, name)] = entry


def _take_usual_eps(sheet: Sheet) -> None:
    """The file's rate goes with Megatron-LM's eps. Under ours it would barely move a weight."""
    if sheet.value("optimizer", "adam") == "adam":
        sheet.entries["adam_eps"] = Entry("--adam-eps", 1e-8)


def _count_virtual_stages(sheet: Sheet, cell: Cell) -> None:
    """The flag gives the layers in a stage of the file's own model, which may be deeper than the cell's."""
    if not (entry := sheet.entries.pop("num_layers_per_virtual_pipeline_stage", None)):
        return
    if _VP not in sheet.inline:
        layers, pp = sheet.entries.get("num_layers"), sheet.entries.get("pipeline_model_parallel_size")
        total = layers.count() if layers else cell.model.traits.num_layers
        total += sum(f"account_for_{end}_in_pipeline_split" in sheet.entries for end in ("embedding", "loss"))
        num_stages, rest = divmod(total, entry.count() * (pp.count() if pp else cell.layout.pp))
        if rest and layers and pp:
            raise UsageError(f"{entry} does not divide {total} layers evenly over {pp}.")
        entry = entry.giving(max(1, num_stages))
    sheet.entries[_VP] = entry


def _layout_refusal(sheet: Sheet, cell: Cell) -> str | None:
    claims: dict[str, tuple[str, Any]] = {
        part: (str(entry), entry.count())
        for name, part in _SIZES.items()
        if (entry := sheet.entries.pop(name, None))
    }
    if entry := sheet.entries.pop("sequence_parallel", None):
        if entry.require_switch() and claims.get("tp", ("", cell.layout.tp))[1] == 1:
            sheet.set_aside[entry.flag] = "Megatron-LM switches it off without tp"
        else:
            claims["sp"] = str(entry), entry.value
    # Where the layout names no ZeRO stage, the flag adds to it, as the inline option does.
    entry = sheet.entries.get("use_distributed_optimizer")
    if entry and (not entry.require_switch() or cell.layout.zero):
        claims["zero"] = str(entry), int(entry.value)
    return shared.layout_refusal(cell, claims)


def _dtype_refusal(sheet: Sheet, cell: Cell) -> str | None:
    entries = {name: entry for name in ("bf16", "fp16") if (entry := sheet.entries.pop(name, None))}
    return shared.dtype_refusal(
        cell, {name: (str(each), each.require_switch()) for name, each in entries.items()}
    )


def _expert_tp_refusal(sheet: Sheet, cell: Cell) -> str | None:
    traits = cell.model.traits
    if not (entry := sheet.entries.pop("expert_tensor_parallel_size", None)):
        return None
    if not traits.moe_layers:
        sheet.set_aside[entry.flag] = "the model has no experts"
    elif entry.count() != (size := expert_tp(traits, cell.layout.tp)):
        return (
            f"{entry} contradicts layout={cell.layout.name}, which splits each expert over {size}. "
            "No layout sets that apart from tp, so give options: {expert_tensor_parallel_size: null}."
        )
    return None
