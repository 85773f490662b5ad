"""Measures a cell, and measures it again where an overflow, a weak step or a GPU's noise calls for that."""

from collections.abc import Callable
from pathlib import Path

from runners.cell import Cell, Device
from runners.execute.measurement import Measurement
from runners.execute.retries.determinism import without_noise
from runners.execute.retries.loss_scale import backed_off
from runners.execute.retries.stronger_step import strengthened

Measure = Callable[[Cell, Path], Measurement]  # with its logs in that folder


def with_second_tries(cell: Cell, device: Device, folder: Path, measure: Measure) -> Measurement:
    def without_overflow(cell: Cell, folder: Path) -> Measurement:
        return backed_off(cell, measure(cell, folder), lambda lower: measure(lower, folder / "lower_scale"))

    measured = without_overflow(cell, folder)
    measured = without_noise(
        cell, device, measured, lambda exact: without_overflow(exact, folder / "deterministic")
    )
    return strengthened(
        cell, measured, lambda stronger, number: without_overflow(stronger, folder / f"stronger_step{number}")
    )
