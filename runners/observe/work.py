"""Counts the matrix products that a rank runs. They show its dtype, and how much of the model it computes."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile

from runners.cell import Cell
from runners.observe.sink import Sink
from runners.records import Record

# The products of linear layers, each with the position of its first factor. Attention scores are left out,
# since many kernels widen them.
_PRODUCTS = {"aten::mm": 0, "aten::addmm": 1}
_DTYPES = {"float": "float32", "double": "float64", "c10::BFloat16": "bfloat16", "c10::Half": "float16"}


class Work(Record):
    multiplications: dict[str, int]  # in the blocks' linear layers, by torch's name for the dtype
    # Those of products as wide as the vocabulary. They are the head's, unless a block has that width too.
    like_head: dict[str, int]
    positions: int  # for which the rank reported logits, with padding


def work_file(folder: Path, phase: str, rank: int) -> Path:
    return folder / f"{phase}.rank{rank}.work.json"


@contextmanager
def counting_work(cell: Cell, sink: Sink, path: Path) -> Iterator[None]:
    # The profiler sees torch's operators from outside, so unlike a dispatch mode it changes no kernel.
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        yield
    share = cell.model.traits.vocab_size / cell.layout.tp
    vocabulary = {cell.model.traits.vocab_size, math.floor(share), math.ceil(share)}
    vocabulary.discard(cell.model.traits.hidden_size)
    in_blocks, like_head = Counter[str](), Counter[str]()
    for event in _innermost(profiler.profiler.kineto_results.events()):
        first = _PRODUCTS[event.name()]
        (rows, inner), (_, columns) = event.shapes()[first : first + 2]
        counts, dtype = like_head if vocabulary & {rows, inner, columns} else in_blocks, event.dtypes()[first]
        counts[_DTYPES.get(dtype, dtype)] += rows * inner * columns
    Work(multiplications=in_blocks, like_head=like_head, positions=sink.num_positions).write(path)


def _innermost(events: list[Any]) -> list[Any]:
    """Under autocast or on DTensors, a product appears again inside itself, as it really runs."""
    products = [each for each in events if each.name() in _PRODUCTS and _has_two_matrices(each)]
    kept: list[Any] = []
    outer_end = 0
    for event in sorted(products, key=lambda each: each.start_ns()):
        if event.start_ns() < outer_end:
            kept[-1] = event
        else:
            kept.append(event)
            outer_end = event.start_ns() + event.duration_ns()
    return kept


def _has_two_matrices(event: Any) -> bool:
    return [len(shape) for shape in event.shapes()[_PRODUCTS[event.name()] :][:2]] == [2, 2]
