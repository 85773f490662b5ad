"""Finds the ranks of a script that hold parts of one copy of the model, and so train on the same tokens."""

from collections import defaultdict
from collections.abc import Sequence

from runners.models.batch import IGNORED, Document, Row
from runners.trace.records import RankTrace


def find_replicas(ranks: Sequence[RankTrace]) -> list[list[int]]:
    """The ranks of each data-parallel replica. A script says nothing of its mesh, so its tokens tell.

    If ranks that should share their tokens do not, there are more replicas than the layout has.
    """
    layout = ranks[0].layout
    size = layout.num_ranks // layout.dp
    if size == 1:
        return [[rank] for rank in range(len(ranks))]
    by_tokens = defaultdict(list)
    for rank, record in enumerate(ranks):
        rows = (row for step in record.steps for row in step.rows)
        by_tokens[tuple(document.content for row in rows for document in row.documents)].append(rank)
    replicas = []
    for members in by_tokens.values():
        # Several replicas may have the same tokens by mistake. Each then gets its share of every stage.
        count = max(1, len(members) // size)
        in_stages = sorted(members, key=lambda rank: ranks[rank].has_labels)
        replicas += [sorted(in_stages[first::count]) for first in range(count)]
    return sorted(replicas)


def replica_rows(replica: int, copies: Sequence[Sequence[Row]]) -> list[Row]:
    """One replica's rows from those of its ranks, each of which may have seen only some of the labels."""
    rows = []
    for same in zip(*copies, strict=True):
        documents = zip(*(row.documents for row in same), strict=True)
        with_fields = max(same, key=lambda row: len(row.fields))
        rows.append(with_fields.but(rank=replica, documents=tuple(map(_with_all_labels, documents))))
    return rows


def _with_all_labels(copies: Sequence[Document]) -> Document:
    by_position = zip(*(document.labels for document in copies), strict=True)
    labels = (next((label for label in seen if label != IGNORED), IGNORED) for seen in by_position)
    return copies[0].but(labels=tuple(labels))
