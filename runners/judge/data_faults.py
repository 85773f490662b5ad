"""Mistakes in a script's own data. The truth replays that data, so no comparison would show them."""

import itertools
from collections.abc import Iterator

from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken
from runners.models.batch import IGNORED, Batch

_MISPLACED = {
    0: "its own token, so they were never shifted",
    2: "the token after next, so they were shifted twice",
}


def data_faults(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.batch.is_recorded:
        return
    batches = [step.batch for step in evidence.plan]
    for one, other in itertools.combinations(range(evidence.cell.layout.dp), 2):
        if all(_have_same_documents(batch, one, other) for batch in batches):
            yield broken("", f"two ranks trained on the same documents, {one} and {other}, in every step")
    for offset, what in _MISPLACED.items():
        if _share_labelled_at(evidence.batch, offset) > 0.95 > _share_labelled_at(evidence.batch, 1):
            yield broken("", f"the labels make each position predict {what}")


def _have_same_documents(batch: Batch, *ranks: int) -> bool:
    """A small data set may repeat itself, so another order counts only among documents that all differ."""
    one, other = (
        [document.ids for row in batch.rows if row.rank == rank for document in row.documents]
        for rank in ranks
    )
    return one == other or (len(set(one)) == len(one) and sorted(one) == sorted(other))


def _share_labelled_at(batch: Batch, offset: int) -> float:
    """The share of labels that are the token this far ahead."""
    hits = [
        label == token
        for document in batch.documents
        for label, token in zip(document.labels, document.ids[offset:], strict=False)
        if label != IGNORED
    ]
    return sum(hits) / max(1, len(hits))
