"""Measures a cell, and measures it again where that can explain a result.

Each kind of retry replaces only the results that its cause can reach.
"""

import math
from collections.abc import Mapping
from pathlib import Path

from runners.cell import Cell
from runners.execute import flow
from runners.execute.attempt import Bench
from runners.execute.measurement import Measurement
from runners.execute.retries.determinism import without_noise
from runners.execute.retries.first_wrong_layer import with_first_wrong_layer
from runners.execute.retries.known_faults import Results, applies, apply_known_faults, mark_expected
from runners.execute.retries.loss_scale import backed_off, scale_notes
from runners.execute.retries.stronger_step import strengthened
from runners.result import Status


def measure_with_retries(cell: Cell, folder: Path, bench: Bench, versions: Mapping[str, str]) -> Measurement:
    measured = _measure(cell, folder, bench)
    faults = [
        fault for fault in cell.backend.known_faults if applies(fault, cell, bench.site.device, versions)
    ]
    measured.results = apply_known_faults(
        cell, faults, measured.results, lambda control: _with_workaround(control, measured, folder, bench)
    )
    for check, expected in cell.expected_failures.items():
        if check in measured.results:
            measured.results[check] = mark_expected(measured.results[check], expected)
    measured.notes += scale_notes(cell, measured)
    return with_first_wrong_layer(cell, measured, lambda cut, name: flow.measure(cut, folder / name, bench))


def _measure(cell: Cell, folder: Path, bench: Bench) -> Measurement:
    """Tries again after an overflow, after a difference that may be noise, and after too weak a step."""

    def without_overflow(variant: Cell, logs: Path) -> Measurement:
        first = flow.measure(variant, logs, bench)
        return backed_off(variant, first, lambda lower: flow.measure(lower, logs / "lower_scale", bench))

    measured = without_overflow(cell, folder)
    measured = without_noise(
        cell, bench.site.device, measured, lambda exact: without_overflow(exact, folder / "deterministic")
    )
    return strengthened(
        cell, measured, lambda stronger, number: without_overflow(stronger, folder / f"stronger_step{number}")
    )


def _with_workaround(control: Cell, measured: Measurement, folder: Path, bench: Bench) -> Results:
    """Measures the cell with a known fault avoided, at the lowered loss scale if the first run needed one.

    A run of `reload` alone could not find that scale: after an overflow it has no state to save.
    """
    scale = min(control.dtype.loss_scale, measured.lowered_scale or math.inf)
    control = control.but(dtype=control.dtype.but(loss_scale=scale))
    logs = folder / f"workaround_{control.checks[0]}"
    # A check may run twice: without the faults that its file accepts, and then without any.
    again = _measure(control, logs / "all" if logs.exists() else logs, bench)
    measured.lowered_scale = again.lowered_scale or measured.lowered_scale
    # A pass has a reason only if it took a second try, which a note then explains.
    if any(result.status is Status.PASS and result.reason for result in again.results.values()):
        measured.notes += tuple(note for note in again.notes if note not in measured.notes)
    return again.results
