"""Turns an input's settings into documents of tokens, arranged in rows."""

import itertools
import random

from runners.cell import Input, Model
from runners.declared.prompts import BatchSize
from runners.jobs.specs import InputJob
from runners.models.batch import Batch, Document, Row
from runners.models.inputs.pictures import Illustrator
from runners.models.inputs.prompt_documents import PromptDocuments


def run(job: InputJob) -> None:
    made = PromptDocuments(job.input, job.model, job.seed)
    batch = _arranged(job.input, made.rows())
    size = BatchSize(
        num_prompts=made.num_prompts,
        num_fillers=made.num_fillers,
        num_tokens=batch.num_tokens,
        num_labels=batch.num_labels,
        longest_row=max(sum(len(document.ids) for document in row.documents) for row in batch.rows),
        num_cut=made.num_cut,
        cut_to=made.length,
        remarks=made.remarks(),
    )
    size.write(job.folder / "size.json")


def make_batch(spec: Input, model: Model, seed: int) -> Batch:
    if spec.prompts:
        return _arranged(spec, PromptDocuments(spec, model, seed).rows())
    rng = random.Random(seed)
    lengths = _random_lengths(spec, rng)
    rows = [[_random_document(length, model.traits.vocab_size, rng) for length in row] for row in lengths]
    if spec.pictures:
        illustrator = Illustrator(model)
        rows = [[illustrator.random_document(one, i, rng) for one in row] for i, row in enumerate(rows)]
    return _arranged(spec, rows)


def _arranged(spec: Input, groups: list[list[Document]]) -> Batch:
    # Rows are dealt out to the ranks in turn, so plain alternation would give each rank of dp2 one side only.
    # A cycle of a prime length mixes them.
    mixed = [True, False, False, True, False, True, True]
    sides = itertools.cycle({"left": [True], "right": [False], "both": mixed}[spec.side])
    is_packed = spec.rows == "packed"
    rows = [Row(documents=tuple(group), pad_left=next(sides) and not is_packed) for group in groups]
    return Batch(rows=tuple(rows), packed=is_packed)


def _random_lengths(spec: Input, rng: random.Random) -> list[list[int]]:
    """For each row, the lengths of its documents. Every document has at least two tokens."""
    assert spec.length and spec.batch_size, "the driver fills these in"
    length = spec.length
    rows = range(spec.batch_size)
    if spec.rows == "full":
        return [[length] for _ in rows]
    if spec.rows == "padded":
        return [[length if row == 0 else rng.randint(max(2, length // 2), length)] for row in rows]
    packed = []
    for _ in rows:
        num_documents = min(3, length // 2)
        cuts = sorted(rng.randint(0, length - 2 * num_documents) for _ in range(num_documents - 1))
        edges = [0, *cuts, length - 2 * num_documents]
        packed.append([2 + stop - start for start, stop in itertools.pairwise(edges)])
    return packed


def _random_document(length: int, vocab_size: int, rng: random.Random) -> Document:
    """Random tokens, of which a prefix of random length has no labels.

    Microbatches then differ in their number of labels, which exposes a loss that averages their means.
    """
    ids = tuple(rng.randrange(vocab_size) for _ in range(length))
    return Document.labelled_from(ids, rng.randrange(max(1, 2 * (length - 1) // 3)))
