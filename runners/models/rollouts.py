"""The prompts that `decode` and `sync` generate from, and the generated text as a batch to score."""

import itertools

import torch
from torch import Tensor

from runners.cell import Cell
from runners.generation import SHARED_PREFIX, Request, Rollout
from runners.models.batch import IGNORED, Batch, Document, Row

NUM_PROMPTS = 8
_NUM_SHARING = 3  # prompts that start with the same prefix


def make_request(cell: Cell, batch: Batch) -> Request:
    """Prompts made from the batch's documents, cut to unequal lengths. The first few share a long prefix."""
    documents = [document.ids for document in batch.documents]
    prefix = tuple(itertools.islice(itertools.cycle(itertools.chain(*reversed(documents))), SHARED_PREFIX))
    room = cell.model.traits.max_positions - cell.new_tokens
    prompts = []
    for number, ids in enumerate(itertools.islice(itertools.cycle(documents), NUM_PROMPTS)):
        whole = (prefix + ids if number < _NUM_SHARING else ids)[:room]
        prompts.append(whole[: max(1, len(whole) - number)])
    return Request(prompts=prompts, new_tokens=cell.new_tokens, seed=cell.seed, **dict(cell.sampling))


def scored_batch(rollout: Rollout) -> Batch:
    """The rollout as a batch whose labels are the generated tokens. The last of those is never an input."""
    rows = []
    for prompt, generation in zip(rollout.request.prompts, rollout.generations, strict=True):
        labels = [IGNORED] * (len(prompt) - 1) + list(generation.tokens)
        rows.append(Row(documents=[Document(ids=(*prompt, *generation.tokens[:-1]), labels=labels)]))
    return Batch(rows=rows)


def token_numbers(request: Request, positions: Tensor) -> Tensor:
    """The tokens' numbers in the scored batch, as `sink.routing` takes them.

    `positions` is [prompts, any], counted from the start of each prompt. One outside its sequence gives -1.
    """
    lengths = torch.tensor([len(prompt) + request.new_tokens - 1 for prompt in request.prompts])[:, None]
    numbers = lengths.cumsum(0) - lengths + positions
    return numbers.masked_fill((positions < 0) | (positions >= lengths), -1)
