"""Mistakes in a script's own data. The truth replays that data, so no comparison would show them."""

import itertools
from collections.abc import Collection, Iterator, Sequence

from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, not_finite
from runners.judge.scripts.script_steps import dropped_step_faults
from runners.models.batch import IGNORED, Batch, Document
from runners.traits import Vision

_MISPLACED = {
    -1: "the token before it, so they were shifted the wrong way",
    0: "its own token, so they were never shifted",
    2: "the token after next, so they were shifted twice",
}
_RUN = 3  # of one special token, which no text has


def data_faults(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.trace.chose_its_tokens:
        return
    yield from (not_finite("", fault) for fault in dropped_step_faults(evidence.cell, evidence.steps))
    batches = [step.batch for step in evidence.steps]
    if vision := evidence.traits.vision:
        if any(_lacks_pixels(document, vision) for batch in batches for document in batch.documents):
            yield broken("", "rows have a picture's tokens, but the model gets no pixel_values for them")
        elif not any(document.pictures for document in evidence.batch.documents):
            evidence.not_witnessed("the vision tower", "its first step has no picture")
    for one, other in itertools.combinations(range(evidence.cell.layout.dp), 2):
        if all(_have_same_documents(batch, one, other) for batch in batches):
            yield broken("", f"two ranks trained on the same documents, {one} and {other}, in every step")
    # Other losses may well use a batch again, as PPO's epochs do.
    if not (evidence.cell.objective.is_another_loss or evidence.job.unknown_loss):
        yield from (broken("", fault) for fault in _repeats(batches, evidence.cell.layout.dp))
    if evidence.traits.scores:  # its labels are classes, and no tokens
        return
    padding_ids = evidence.trace.first.padding_ids
    if fault := next(filter(None, (_wrong_labels(batch, padding_ids) for batch in batches)), None):
        yield broken("", fault)
    for batch in batches:
        faults = (_unmasked(document, padding_ids) for document in batch.documents)
        yield from (broken("", fault) for fault in dict.fromkeys(faults) if fault)


def _lacks_pixels(document: Document, vision: Vision) -> bool:
    """One such token alone may be there by chance, among random ones."""
    (before, after), ids = vision.frame, document.ids
    starts = {(before, vision.token, vision.token), (before, vision.token, after)}
    return not document.pictures and not starts.isdisjoint(zip(ids, ids[1:], ids[2:], strict=False))


def _repeats(batches: Sequence[Batch], num_ranks: int) -> Iterator[str]:
    for rank in range(num_ranks):
        steps = [_microbatches(batch, rank) for batch in batches]
        who = f"rank {rank}" if num_ranks > 1 else "the script"
        if len(steps) > 1 and all(step == steps[0] for step in steps):
            yield f"{who} trained on one batch in every step, as when its loader starts anew or runs out"
        elif all(len(step) > 1 and all(one == step[0] for one in step) for step in steps):
            yield f"{who} accumulated one microbatch {len(steps[0])} times in each step"


def _microbatches(batch: Batch, rank: int) -> list[list[Document]]:
    groups = itertools.groupby((row for row in batch.rows if row.rank == rank), lambda row: row.microbatch)
    return [[document for row in rows for document in row.documents] for _, rows in groups]


def _wrong_labels(batch: Batch, padding_ids: Collection[int]) -> str | None:
    """Nothing follows a document's last position, and unmasked padding may follow its end token."""
    pairs = [
        (label, token)
        for document in batch.documents
        for label, token in zip(document.labels, document.ids[1:], strict=False)
        if label != IGNORED
    ]
    wrong = [pair for pair in pairs if pair[0] != pair[1] and not set(pair) <= set(padding_ids)]
    if not wrong:
        return _wrapped_labels(batch)
    for offset, what in _MISPLACED.items():
        if _share_labelled_at(batch, offset) > 0.95:
            return f"the labels make each position predict {what}"
    return f"the labels are misaligned: {len(wrong)} of {len(pairs)} in a step are not the next token"


def _wrapped_labels(batch: Batch) -> str | None:
    rows = [row.documents for row in batch.rows if row.documents]
    firsts, lasts = [row[0].ids[0] for row in rows], [row[-1].labels[-1] for row in rows]
    if firsts == lasts and len(set(firsts)) > 2:
        return "each row's last label is its first token, as when the labels are rolled; set it to -100"
    return None


def _unmasked(document: Document, padding_ids: Collection[int]) -> str | None:
    """Padding that no attention mask marks looks like text to the truth."""
    ids, labels = document.ids, document.labels
    if len(ids) <= _RUN or set(labels) == {IGNORED}:
        return None
    if ids[-1] in padding_ids and len({*ids[-_RUN:], *labels[-_RUN:-1]}) == 1:
        return f"rows end in padding (token {ids[-1]}) that has labels; set those to -100"
    if ids[0] in padding_ids and len(set(ids[:_RUN])) == 1:
        return f"rows start with padding (token {ids[0]}) that no attention mask hides"
    return None


def _have_same_documents(batch: Batch, *ranks: int) -> bool:
    """A small data set may repeat itself, so another order counts only among documents that all differ."""
    one, other = (
        [document.content for row in batch.rows if row.rank == rank for document in row.documents]
        for rank in ranks
    )
    return one == other or (len(set(one)) == len(one) and sorted(one) == sorted(other))


def _share_labelled_at(batch: Batch, offset: int) -> float:
    """The share of labels that are the token this far ahead."""
    hits = [
        label == token
        for document in batch.documents
        for label, token in zip(
            document.labels[max(0, -offset) :], document.ids[max(0, offset) :], strict=False
        )
        if label != IGNORED
    ]
    return sum(hits) / max(1, len(hits))
