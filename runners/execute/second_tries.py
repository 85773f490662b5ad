"""Measures a cell, and measures it again where an overflow or too weak a step calls for that."""

from collections.abc import Callable
from pathlib import Path

from runners.cell import Cell
from runners.execute.loss_scale import backed_off
from runners.execute.measurement import Measurement
from runners.execute.stronger_step import strengthened

Measure = Callable[[Cell, Path], Measurement]  # with its logs in that folder


def with_second_tries(cell: Cell, folder: Path, measure: Measure) -> Measurement:
    def without_overflow(cell: Cell, folder: Path) -> Measurement:
        return backed_off(cell, measure(cell, folder), lambda lower: measure(lower, folder / "lower_scale"))

    return strengthened(
        cell,
        without_overflow(cell, folder),
        lambda stronger, number: without_overflow(stronger, folder / f"stronger_step{number}"),
    )
