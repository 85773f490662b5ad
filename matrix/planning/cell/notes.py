"""What a reader must know of a cell's verdict, as far as planning can tell."""

from collections.abc import Iterator

from matrix.planning.cell.batches import batch_notes
from matrix.planning.cell.obstacles import InstalledBackend
from matrix.planning.cell.precision import precision_notes
from runners.cell import Cell
from runners.declared.prompts import MIN_TOKENS
from runners.notes import not_tested


def cell_notes(cell: Cell, installed: InstalledBackend) -> Iterator[str]:
    model, spec = cell.model, cell.input
    yield from model.remarks
    if model.full_size and cell.runnable and (reason := installed.obstacle_at_full_size(cell)):
        where = f"{cell.layout.name} on {cell.backend.name}"
        yield f"At full size, {model.name} would not run at {where}: {reason}."
    if model.whole_depth:
        yield not_tested(
            f"Of the {model.whole_depth} blocks of {model.name}, depth= left {model.traits.num_layers}."
        )
    if model.tower_of:
        yield not_tested(
            f"{model.name} is a multimodal model ({model.tower_of}). Only its text tower was tested."
        )
    if model.traits.vision:
        yield not_tested("No video was tested.")
    if model.traits.recurrent_layers and spec.rows == "packed" and cell.runnable:
        yield (
            f"{model.name} has recurrent layers. Unless a kernel is told where documents end, "
            "their state crosses from one packed document to the next."
        )
    yield from precision_notes(cell, installed.spec)
    yield from batch_notes(cell)
    num_tokens = spec.size.num_tokens if spec.size else (spec.batch_size or 0) * (spec.length or 0)
    if 0 < num_tokens < MIN_TOKENS:
        yield f"The batch has fewer than {MIN_TOKENS} tokens, so its ratios are noisier than usual."
    elif spec.size and cell.num_steps and spec.size.num_labels < MIN_TOKENS // 2:
        yield f"The batch has only {spec.size.num_labels} labels, so its loss is noisier than usual."
    if cell.tolerances:
        yield not_tested(f"{', '.join(cell.tolerances)}: judged by a fixed atol and rtol, not by the floor.")
