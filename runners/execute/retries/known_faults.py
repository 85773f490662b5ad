"""Which failures were foreseen: an engine's known faults, and those that a sweep expects."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from packaging.specifiers import SpecifierSet

from runners.base.dotted import merge_options, value_at
from runners.cell import Cell, Check, Device, ExpectedFailure, KnownFault, Workaround
from runners.models.quantized.formats import has_ragged_blocks
from runners.result import CheckResult, Status

Results = Mapping[str, CheckResult]
Measure = Callable[[Cell], Results]
_PATCH_KINDS = ("before_build", "after_build")
_ALSO = "; also: "

# The conditions on a cell's model, input and recipe that a known fault can list under `traits`.
FAULT_TRAITS = {
    "tied": lambda cell: cell.model.traits.tied,
    "moe": lambda cell: bool(cell.model.traits.moe_layers),
    "window": lambda cell: any(cell.model.traits.windows),
    "qk_norm": lambda cell: "replicated_with_grad_allreduce" in cell.model.traits.tp_styles,
    "latent": lambda cell: "kv_lora_rank" in cell.model.traits.config.values,
    "recurrent": lambda cell: bool(cell.model.traits.recurrent_layers),
    "delta_net": lambda cell: "linear_num_key_heads" in cell.model.traits.config.values,
    "sinks": lambda cell: _has_parameter(cell, ".sinks"),
    "shared_gate": lambda cell: _has_parameter(cell, ".shared_expert_gate.weight"),
    "expert_biases": lambda cell: _has_parameter(cell, ".experts.down_proj_bias"),
    "accumulates": lambda cell: (
        (cell.input.microbatches or (cell.input.batch_size or math.inf) / cell.layout.dp) > 1
    ),
    "whole_experts": lambda cell: 1 < cell.layout.ep == cell.layout.dp * cell.layout.tp,
    "packed": lambda cell: cell.input.rows == "packed",
    "masked": lambda cell: cell.input.needs_mask,
    "ragged_blocks": lambda cell: has_ragged_blocks(cell.model),
    "split_blocks": lambda cell: has_ragged_blocks(cell.model, cell.layout.num_ranks),
    "autocast": lambda cell: cell.autocasts,
    "clips": lambda cell: cell.recipe.clips,
    "adam": lambda cell: cell.recipe.optimizer != "sgd",
    "muon": lambda cell: bool(cell.recipe.matrices),
    "row_balancing": lambda cell: bool(cell.objective.routers.row_balancing),
    "global_balancing": lambda cell: bool(cell.objective.routers.global_balancing),
    "router_z_loss": lambda cell: bool(cell.objective.routers.z_loss),
    "router_bias": lambda cell: bool(cell.recipe.router_bias_rate),
    "counts_tokens": lambda cell: cell.objective.has_router_loss or bool(cell.recipe.router_bias_rate),
    "prediction": lambda cell: bool(cell.objective.prediction_depth),
}


def _has_parameter(cell: Cell, ending: str) -> bool:
    return any(name.endswith(ending) for name in cell.model.traits.parameters.parameters)


def applies(fault: KnownFault, cell: Cell, device: Device, versions: Mapping[str, str]) -> bool:
    reloaded = cell.reloads[0].layout if cell.reloads else cell.layout
    config = {**cell.model.traits.config.values, "model_type": cell.model.traits.model_type}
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
        and all(value_at(cell.backend.options, path) == value for path, value in fault.options.items())
        and all(value_at(config, path) == value for path, value in fault.config.items())
        and not (fault.workaround and _take_workaround(cell, fault.workaround) == cell)
    )


def _holds(word: str, present: set[str]) -> bool:
    return word[1:] not in present if word.startswith("!") else word in present


def _take_workaround(cell: Cell, way: Workaround) -> Cell:
    # Two faults may name one patch, which must not undo its fault twice.
    patches = cell.backend.patches
    for kind in _PATCH_KINDS:
        present = getattr(patches, kind)
        new = (name for name in getattr(way, kind) if name not in present)
        patches = patches.but(**{kind: (*present, *new)})
    return cell.but(
        backend=cell.backend.but(options=merge_options(cell.backend.options, way.options), patches=patches),
        dtype=cell.dtype.but(loss_scale=way.loss_scale or cell.dtype.loss_scale),
        input=cell.input.but(**way.input),
    )


def apply_known_faults(
    cell: Cell, faults: Sequence[KnownFault], results: Results, measure: Measure
) -> dict[str, CheckResult]:
    """Marks the results that accepted faults cover as `xfail` or `xpass`. Any other fault is only named."""
    marked = _excuse(cell, [fault for fault in faults if fault.is_accepted], results, measure)
    suspects = {}
    for check, result in results.items():
        listed = [fault for fault in faults if check in fault.checks]
        unaccepted = [fault for fault in listed if not fault.is_accepted]
        if marked[check].status.fails_run() and any(_could_cause(result, fault) for fault in unaccepted):
            suspects[check] = listed
    for check, again in _run_controls(cell, suspects, measure).items():
        unaccepted = [fault for fault in suspects[check] if not fault.is_accepted]
        if again.status is Status.PASS:
            marked[check] = _blamed(results[check], unaccepted)
        else:
            marked[check] = _still_wrong(results[check], again, unaccepted[0])
    return marked


def _excuse(
    cell: Cell, faults: Sequence[KnownFault], results: Results, measure: Measure
) -> dict[str, CheckResult]:
    """A known fault could hide a new one in the same check.

    So if it has a workaround, the cell runs again with that, and the check must then pass.
    """
    marked = dict(results)
    listing = {check: [fault for fault in faults if check in fault.checks] for check in results}
    covering: dict[Check, KnownFault] = {}
    for check, result in results.items():
        certain = [fault for fault in listing[check] if fault.strict]
        # A near miss that was cleared may have been the fault.
        if certain and result.status is Status.PASS and not result.first_ratio:
            marked[check] = _foreseen(result, certain[-1].reason)
        elif fault := next((fault for fault in listing[check] if _covers(fault, result)), None):
            covering[check] = fault
        elif listing[check] and result.status is Status.FAIL:
            marked[check] = _past_bound(result, max(listing[check], key=lambda fault: fault.max_error))
    measured = _run_controls(cell, {check: listing[check] for check in covering}, measure)
    for check, fault in covering.items():
        again = measured.get(check, results[check])
        unavoided = [other for other in listing[check] if check not in measured or not other.workaround]
        if again.status is Status.PASS:
            *others, last = _all_reasons(fault, listing[check])
            caveat = _caveat(cell, _control(cell, listing[check]))
            marked[check] = _foreseen(results[check].but(status=Status.FAIL), *others, last + caveat)
        elif left := next((other for other in unavoided if _covers(other, again)), None):
            doubt = f"a second fault with an error up to {left.max_error:g} is not ruled out"
            marked[check] = _foreseen(results[check], f"{left.reason}; no workaround avoids it, so {doubt}")
        else:
            marked[check] = _still_wrong(results[check], again, fault)
    return marked


def _run_controls(cell: Cell, faults: Mapping[Check, Sequence[KnownFault]], measure: Measure) -> Results:
    """A check takes the workarounds of its own faults alone, since each could avoid a second fault too."""
    controls = {check: _control(cell, faults[check]) for check in cell.checks if check in faults}
    measured: dict[str, CheckResult] = {}
    for check, control in controls.items():
        if control != cell and check not in measured:
            sharing = tuple(other for other in controls if controls[other] == control)
            measured |= measure(control.but(checks=sharing))
    return measured


def _still_wrong(first: CheckResult, again: CheckResult, fault: KnownFault) -> CheckResult:
    avoided = f"with the known fault avoided ({fault.reason})"
    if first.status is Status.FAIL and not again.status.measured:
        return first.with_aside(f"; {avoided}, it is {again.status}: {again.reason}")
    return again.with_aside(f"; {avoided}")


def _blamed(result: CheckResult, faults: Sequence[KnownFault]) -> CheckResult:
    """The check passed with these faults avoided, so any of them may have had a part in its failure."""
    reasons = _all_reasons(faults[0], faults)
    named = _ALSO.join(reasons)
    ways = [fault.workaround for fault in faults if fault.workaround]
    by_kind = {
        kind: dict.fromkeys(name for way in ways for name in getattr(way, kind)) for kind in _PATCH_KINDS
    }
    patches = ", ".join(f"{kind}: [{', '.join(found)}]" for kind, found in by_kind.items() if found)
    names = ", ".join(dict.fromkeys(fault.name for fault in faults if fault.name))
    reason = (
        f"{named} ({result.reason}). Training would meet this known fault too. The check passes with "
        f"its workaround, patches: {{{patches}}}, which your training must then call as well. "
        f"To accept the fault instead, give the backend file accept_faults: [{names}]"
    )
    return result.but(status=Status.FAIL, foreseen=named, faults=reasons, reason=reason)


def _control(cell: Cell, faults: Sequence[KnownFault]) -> Cell:
    return reduce(_take_workaround, (fault.workaround for fault in faults if fault.workaround), cell)


def _all_reasons(covering: KnownFault, listed: Sequence[KnownFault]) -> tuple[str, ...]:
    """The control avoided the other faults too, so any of them may have had a part in the failure."""
    avoided = (fault.reason for fault in listed if fault.workaround)
    return tuple(dict.fromkeys([covering.reason, *avoided]))


def _caveat(cell: Cell, control: Cell) -> str:
    """What a control that passed leaves open. A patch can undo just the fault; another setting cannot."""
    changed = [
        *(f"the input's {key}" for key in _differing(dict(cell.input), dict(control.input))),
        *(f"the option {key}" for key in _differing(cell.backend.options, control.backend.options)),
        *(["the loss scale"] if control.dtype != cell.dtype else []),
    ]
    if not changed:
        return ""
    return (
        f"; its workaround changes {' and '.join(changed)}, so a second fault that this also avoids is not "
        "ruled out. An `after_build` workaround would keep the cell as it is"
    )


def _differing(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [key for key, value in after.items() if key not in before or before[key] != value]


def _could_cause(result: CheckResult, fault: KnownFault) -> bool:
    return result.status is Status.FAIL or (result.status is Status.ERROR and fault.crashes)


def _covers(fault: KnownFault, result: CheckResult) -> bool:
    return _could_cause(result, fault) and (result.status is Status.ERROR or _within_bound(result, fault))


def _within_bound(result: CheckResult, expected: ExpectedFailure) -> bool:
    if result.has_nan:
        return expected.covers_nan
    return (result.largest_error or math.inf) <= expected.max_error


def _past_bound(result: CheckResult, expected: ExpectedFailure) -> CheckResult:
    if result.has_nan:
        why = "it has no `covers_nan: true`"
    else:
        why = f"the error {result.largest_error or math.inf:.3g} is above its max_error"
    return result.but(reason=f"{result.reason}; not covered by the entry ({expected.reason}), since {why}")


def mark_expected(result: CheckResult, expected: ExpectedFailure) -> CheckResult:
    if result.status is Status.FAIL and not _within_bound(result, expected):
        return _past_bound(result, expected)
    return _foreseen(result, expected.reason)


def _foreseen(result: CheckResult, *faults: str) -> CheckResult:
    """Like pytest's strict xfail: a check that should fail but passes is an `xpass`, and fails the run."""
    named = _ALSO.join(faults)
    if result.status is Status.FAIL:
        status, reason = Status.XFAIL, f"{named} ({result.reason})"
    elif result.status is Status.PASS:
        status, reason = Status.XPASS, f"passed, though listed as failing; remove the entry: {named}"
    else:
        return result
    return result.but(status=status, foreseen=named, faults=faults, reason=reason)
