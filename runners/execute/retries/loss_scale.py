"""Backs the loss scale off after an overflow, as fp16 training does.

How near a gradient comes to fp16's largest number depends on where an engine divides by the number of ranks
and microbatches. So a correct engine can overflow at a scale at which the reference does not.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from runners.backends.spec import spec_of
from runners.cell import TRAINING_CHECKS, Cell
from runners.declared.check_specs import CHECK_SPECS
from runners.execute.measurement import Measurement
from runners.result import Cause, CheckResult, Status

_BACK_OFF = 16


def backed_off(cell: Cell, first: Measurement, measure: Callable[[Cell], Measurement]) -> Measurement:
    """After an overflow, the results that it could reach come from a run at a lower scale."""
    scale = cell.dtype.loss_scale
    if scale <= _BACK_OFF or not any(map(_overflowed, first.results.values())):
        return first
    # No scale reaches a forward pass, and a script has a scale of its own.
    if first.judged.has_nan_forward or spec_of(cell.backend).runs_itself:
        return first
    lower = cell.dtype.but(loss_scale=scale / _BACK_OFF)
    second = measure(cell.but(dtype=lower, twin=cell.twin and cell.twin.but(dtype=lower)))
    if any(map(_overflowed, second.results.values())):
        return first
    kept = {check: result for check, result in first.results.items() if _stands(result)}
    failed_log = second.failed_log or (first.failed_log if kept else None)
    return replace(
        second, results=second.results | kept, failed_log=failed_log, lowered_scale=lower.loss_scale
    )


def scale_notes(cell: Cell, measured: Measurement) -> tuple[str, ...]:
    if not measured.lowered_scale:
        return ()
    overflow = f"{cell.model.name} overflowed at a loss scale of {cell.dtype.loss_scale:g}"
    return (f"On {cell.backend.in_notes}, {overflow}. Such a cell was judged at {measured.lowered_scale:g}.",)


def _overflowed(result: CheckResult) -> bool:
    is_not_finite = result.ratio is not None and not math.isfinite(result.ratio)
    return result.check in TRAINING_CHECKS and (is_not_finite or result.cause is Cause.NO_FLOOR)


def _stands(result: CheckResult) -> bool:
    """Whether something went wrong in this check that no overflow explains."""
    spec = CHECK_SPECS[result.check]
    if result.status is Status.PASS or _overflowed(result) or spec.compares_all:
        return False
    if not spec.trains:
        return True
    return result.status is Status.FAIL and math.isfinite(result.largest_error or math.inf)
