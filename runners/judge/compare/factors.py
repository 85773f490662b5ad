"""The counts by which a loss is commonly multiplied or divided by mistake."""

import math

from runners.cell import Cell
from runners.models.batch import IGNORED, Batch
from runners.models.training.token_weights import microbatch_tokens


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
    """The names of the usual factors that are within the relative `tolerance` of `scale`."""
    factors = usual_factors(cell, batch)
    if cell.dtype.loss_scale > 1:
        factors["the loss scale"] = cell.dtype.loss_scale
        factors["one over the loss scale"] = 1 / cell.dtype.loss_scale
    # A script may count the label of a row's first token, though no position predicts it.
    num_first = sum(row.documents[0].labels[0] != IGNORED for row in batch.rows if row.documents)
    if batch.is_recorded and num_first:
        share = batch.num_labels / (batch.num_labels + num_first)
        factors["the share of labels that are not first in their row"] = share
    names = []
    for name, factor in factors.items():
        if math.isclose(scale, factor, rel_tol=min(tolerance, 0.1 * abs(1 - factor))):
            names.append(name)
    return " and ".join(names) or None
