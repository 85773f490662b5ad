"""All that a reference is made from."""

from pathlib import Path
from typing import Self

from runners.cell import Cell, Computation
from runners.declared.phases import FORWARD
from runners.layout import Layout
from runners.recipe import Objective


class ReferenceSpec(Computation):
    """The reference's code is given this and never the cell, so the whole record can key the cache.

    A reference ends at the first gradient, since later steps start from each cell's own weights.
    """

    runs_forward: bool
    runs_backward: bool
    clip: float | None  # a declared threshold
    clip_fraction: float  # of the first gradient's norm, if none is declared
    autocasts: bool
    accumulates_in_fp32: bool  # the gradients of a 16-bit model, over its microbatches
    taps: tuple[str, ...]  # patterns of modules whose outputs are recorded besides the usual ones
    plugin_paths: tuple[Path, ...]  # where the objective's function is found

    @classmethod
    def of(cls, cell: Cell) -> Self:
        """Leaves out what cannot change the reference, so that more cells share one."""
        trains = cell.num_steps > 0
        objective = cell.objective if trains else Objective(temperature=cell.objective.temperature)
        layout, microbatches = Layout(), None
        if objective.depends_on_microbatches:
            layout, microbatches = Layout(dp=cell.layout.dp), cell.input.microbatches
            if cell.layout.vp > 1:  # an interleaved schedule rounds the number of microbatches
                layout = layout.but(pp=cell.layout.pp, vp=cell.layout.vp)
        return cls(
            model=cell.model,
            dtype=cell.dtype,
            layout=layout,
            input=cell.input.but(name="", microbatches=microbatches, size=None),
            seed=cell.seed,
            objective=objective,
            runs_forward=trains or FORWARD in cell.recorded,
            runs_backward=trains,
            clip=cell.recipe.clip if trains else None,
            clip_fraction=cell.recipe.clip_fraction if trains else 1.0,
            autocasts=cell.autocasts,
            accumulates_in_fp32=trains and cell.backend.accumulate_in_fp32 and cell.dtype.num_bytes < 4,
            taps=tuple(sorted(cell.backend.taps.values())),
            plugin_paths=cell.backend.plugin_paths if objective.function else (),
        )
