"""Which failures were foreseen: an engine's known faults, and those that a sweep expects."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from packaging.specifiers import SpecifierSet

from runners.cell import Cell, Check, Device, KnownFault, Workaround
from runners.result import CheckResult, Status

Results = Mapping[str, CheckResult]

# The conditions on a cell's model and input that a known fault can list under `traits`.
FAULT_TRAITS = {
    "tied": lambda cell: cell.model.traits.tied,
    "moe": lambda cell: bool(cell.model.traits.moe_layers),
    "window": lambda cell: any(cell.model.traits.windows),
    "qk_norm": lambda cell: "replicated_with_grad_allreduce" in cell.model.traits.tp_styles,
    "accumulates": lambda cell: (
        (cell.input.microbatches or (cell.input.batch_size or math.inf) / cell.layout.dp) > 1
    ),
    "whole_experts": lambda cell: 1 < cell.layout.ep == cell.layout.dp * cell.layout.tp,
    "packed": lambda cell: cell.input.rows == "packed",
    "masked": lambda cell: cell.input.needs_mask,
}


def applies(fault: KnownFault, cell: Cell, device: Device, versions: Mapping[str, str]) -> bool:
    reloaded = cell.reloads[0].layout if cell.reloads else cell.layout
    traits = {name for name, holds in FAULT_TRAITS.items() if holds(cell)}
    return (
        all(
            name in versions and SpecifierSet(wanted).contains(versions[name], prereleases=True)
            for name, wanted in fault.versions.items()
        )
        and not any(name in versions for name in fault.without)
        and device in (fault.devices or [device])
        and cell.dtype.name in (fault.dtypes or [cell.dtype.name])
        and all(_holds(word, {*cell.layout.parts, *cell.layout.words}) for word in fault.layout)
        and all(_holds(word, {*reloaded.parts, *reloaded.words}) for word in fault.reload_layout)
        and all(_holds(word, traits) for word in fault.traits)
        and all(_option(cell.backend.options, path) == value for path, value in fault.options.items())
    )


def _holds(word: str, present: set[str]) -> bool:
    return word[1:] not in present if word.startswith("!") else word in present


def _option(options: Any, path: str) -> Any:
    for key in path.split("."):
        options = options.get(key) if isinstance(options, dict) else None
    return options


def _take_workaround(cell: Cell, way: Workaround) -> Cell:
    patches = cell.backend.patches.but(after_build=(*cell.backend.patches.after_build, *way.after_build))
    return cell.but(
        backend=cell.backend.but(options=merge_options(cell.backend.options, way.options), patches=patches),
        dtype=cell.dtype.but(loss_scale=way.loss_scale or cell.dtype.loss_scale),
        input=cell.input.but(**way.input),
    )


def merge_options(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        is_section = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge_options(base[key], value) if is_section else value
    return merged


def weigh(
    cell: Cell, faults: Sequence[KnownFault], results: Results, measure: Callable[[Cell], Results]
) -> dict[str, CheckResult]:
    """Marks the results that known faults cover as `xfail` or `xpass`.

    A known fault could hide a new one in the same check. So if it has a workaround, the cell runs again with
    that, and the check must then pass.
    """
    weighed = dict(results)
    covering: dict[Check, KnownFault] = {}
    for fault in faults:
        for check in (check for check in fault.checks if check in results):
            if results[check].status is Status.PASS:
                weighed[check] = foreseen(results[check], fault.reason)
            elif _within_bound(results[check], fault):
                covering.setdefault(check, fault)
    ways = [fault.workaround for fault in faults if fault.workaround]
    controlled = tuple(check for check in cell.checks if check in covering and covering[check].workaround)
    controls = measure(reduce(_take_workaround, ways, cell).but(checks=controlled)) if controlled else {}
    for check, fault in covering.items():
        if (control := controls.get(check)) and control.status is not Status.PASS:
            reason = f"{control.reason}; with the known fault avoided ({fault.reason})"
            weighed[check] = control.but(reason=reason)
        else:
            weighed[check] = foreseen(results[check], fault.reason)
    return weighed


def _within_bound(result: CheckResult, fault: KnownFault) -> bool:
    return result.status is Status.FAIL and (result.largest_error or math.inf) <= fault.max_error


def foreseen(result: CheckResult, reason: str) -> CheckResult:
    """Like pytest's strict xfail: a check that should fail but passes is an `xpass`, and fails the run."""
    if result.status is Status.FAIL:
        return result.but(status=Status.XFAIL, foreseen=reason, reason=f"{reason} ({result.reason})")
    if result.status is Status.PASS:
        return result.but(
            status=Status.XPASS,
            foreseen=reason,
            reason=f"passed, though listed as failing; remove the entry: {reason}",
        )
    return result
