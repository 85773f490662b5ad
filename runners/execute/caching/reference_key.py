"""What a cell's reference depends on."""

from runners.cell import Cell
from runners.declared.phases import FORWARD
from runners.models.checkpoint.files import fingerprint


def reference_arguments(cell: Cell) -> tuple[object, ...]:
    """The parts of a cell that its reference depends on. Cells that agree on them share a reference."""
    model = cell.model
    weights = (
        fingerprint(model.folder)
        if model.folder and (not model.miniature or model.trust_remote_code)
        else None
    )
    # Only the first step is shared, since the later ones start from each cell's own weights.
    layout, objective = cell.layout, cell.objective
    grouping = (layout.dp, layout.vp > 1 and layout.pp, cell.input.microbatches)
    clip = cell.recipe.clip, cell.recipe.clip_fraction
    trains = (objective, objective.depends_on_microbatches and grouping, clip) if cell.num_steps else None
    accumulates_wider = bool(cell.num_steps) and cell.backend.accumulate_in_fp32 and cell.dtype.num_bytes < 4
    parameters = model.traits.parameters.parameters.items()
    held = [
        (name, each.trains, each.fp32_under)
        for name, each in parameters
        if each.fp32_under or not each.trains
    ]
    adapter = model.adapter, model.adapter and model.adapter.file and fingerprint(model.adapter.file.parent)
    return (
        (held, adapter, cell.autocasts),
        (model.config, model.miniature, model.trust_remote_code, weights, cell.seed),
        (cell.dtype, accumulates_wider),
        cell.input.but(name="", microbatches=None, size=None, origin=None),
        bool(cell.input.origin),  # the rows of a file have a budget of tokens
        (trains or FORWARD in cell.recorded, sorted(cell.backend.taps.values())),
    )
