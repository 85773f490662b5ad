"""Backs the loss scale off after an overflow, as fp16 training does.

How near a gradient comes to fp16's largest number depends on where an engine divides by the number of ranks
and microbatches. So a correct engine can overflow at a scale at which the reference does not.
"""

import math
from collections.abc import Callable

from runners.cell import TRAINING_CHECKS, Cell
from runners.execute.measurement import Measurement
from runners.result import NO_FLOOR, CheckResult

_BACK_OFF = 16


def backed_off(cell: Cell, first: Measurement, measure: Callable[[Cell], Measurement]) -> Measurement:
    """The measurement at a lower scale, if the first one overflowed and that one does not."""
    scale = cell.dtype.loss_scale
    if scale <= _BACK_OFF or not any(map(_overflowed, first.results.values())):
        return first
    lower = cell.dtype.but(loss_scale=scale / _BACK_OFF)
    second = measure(cell.but(dtype=lower, twin=cell.twin and cell.twin.but(dtype=lower)))
    if any(map(_overflowed, second.results.values())):
        return first
    second.lowered_scale = lower.loss_scale
    return second


def scale_notes(cell: Cell, measured: Measurement) -> tuple[str, ...]:
    if not measured.lowered_scale:
        return ()
    overflow = f"{cell.model.name} overflowed at a loss scale of {cell.dtype.loss_scale:g}"
    return (f"On {cell.backend.in_notes}, {overflow}. Such a cell was judged at {measured.lowered_scale:g}.",)


def _overflowed(result: CheckResult) -> bool:
    is_not_finite = result.ratio is not None and not math.isfinite(result.ratio)
    return result.check in TRAINING_CHECKS and (is_not_finite or result.reason == NO_FLOOR)
