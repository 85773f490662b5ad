"""One long row, which joins the forward pass of a short input.

Some faults begin only at a late position, as when positions are cast to bf16, which holds whole numbers up to
256. Making every row that long would cost each step sixteen times as much.
"""

import random
from pathlib import Path

from runners.cell import Computation
from runners.models.batch import Batch, Document, Row

LONG_ROW_FILE = "long_row.json"  # beside batch.json


def make_long_row(cell: Computation) -> Batch | None:
    traits = cell.model.traits
    length = min(cell.input.long_row or 0, traits.max_positions)
    if cell.input.prompts or length <= (cell.input.length or 0):
        return None
    rng = random.Random(f"long row {cell.seed}")
    ids = tuple(rng.randrange(traits.vocab_size) for _ in range(length))
    return Batch(rows=(Row(documents=(Document.labelled_from(ids),)),))


def read_long_row(folder: Path) -> Batch | None:
    path = folder / LONG_ROW_FILE
    return Batch.read(path) if path.exists() else None


def with_long_row(batch: Batch, long_row: Batch | None) -> Batch:
    """The batch with the long row last, so that the other tokens keep their numbers."""
    return batch.but(rows=(*batch.rows, *long_row.rows)) if long_row else batch
