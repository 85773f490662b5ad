"""The counts by which a loss is commonly multiplied or divided by mistake."""

import math

from runners.cell import Cell
from runners.models.batch import Batch
from runners.models.objective import microbatch_tokens


def usual_factors(cell: Cell, batch: Batch) -> dict[str, float]:
    ranks = cell.layout.dp
    steps = len(microbatch_tokens(cell, batch)) / ranks
    counts = {
        "the number of accumulation steps": steps,
        "the number of data-parallel ranks": ranks,
        "the number of accumulation steps times that of ranks": steps * ranks if min(steps, ranks) > 1 else 1,
        "the number of labelled tokens": batch.num_labels,
        "the number of labelled tokens for each rank": batch.num_labels / ranks if ranks > 1 else 1,
    }
    counts = {name: count for name, count in counts.items() if count > 1}
    return counts | {f"one over {name}": 1 / count for name, count in counts.items()}


def name_factor(scale: float, cell: Cell, batch: Batch, tolerance: float) -> str | None:
    factors = usual_factors(cell, batch)
    return (
        " and ".join(name for name in factors if math.isclose(scale, factors[name], rel_tol=tolerance))
        or None
    )
