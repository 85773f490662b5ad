"""Counts the matrix products that a rank runs. They show its dtype, and how much of the model it computes."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runners.base.records import Record
from runners.cell import Cell
from runners.observe.sink import Sink

# The products of linear layers, each with the position of its first factor. Attention scores are left out,
# since many kernels widen them.
_PRODUCTS = {"mm": 0, "addmm": 1}
# The dispatcher's last stop before the device's kernel. Autocast and DTensor have done their part by then, so
# a product is seen once, as it really runs. A dispatch mode or the profiler would slow every other operator.
_LAST_STOP = torch.DispatchKey.BackendSelect


class Work(Record):
    multiplications: dict[str, int]  # in the blocks' linear layers, by torch's name for the dtype
    # Those of products as wide as the vocabulary. They are the head's, unless a block has that width too.
    like_head: dict[str, int]
    positions: int  # for which the rank reported logits, with padding


def work_file(folder: Path, phase: str, rank: int) -> Path:
    return folder / f"{phase}.rank{rank}.work.json"


@contextmanager
def counting_work(cell: Cell, sink: Sink, path: Path) -> Iterator[None]:
    share = cell.model.traits.vocab_size / cell.layout.tp
    vocabulary = {cell.model.traits.vocab_size, math.floor(share), math.ceil(share)}
    vocabulary.discard(cell.model.traits.hidden_size)
    in_blocks, like_head = Counter[str](), Counter[str]()

    def count(left: Tensor, right: Tensor) -> None:
        if not sink.counts_products:
            return
        sizes = *left.shape, right.shape[1]
        counts = like_head if vocabulary.intersection(sizes) else in_blocks
        counts[str(left.dtype).removeprefix("torch.")] += math.prod(sizes)

    with _watching_products(count):
        yield
    Work(multiplications=in_blocks, like_head=like_head, positions=sink.num_positions).write(path)


@contextmanager
def _watching_products(see: Callable[[Tensor, Tensor], None]) -> Iterator[None]:
    def pass_on(operator: Any, first: int, keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Tensor:
        result = operator.redispatch(keys.remove(_LAST_STOP), *args, **kwargs)
        if not keys.has(torch.DispatchKey.Meta):  # DTensor works out shapes on tensors with no data
            see(*args[first : first + 2])
        return result

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, first in _PRODUCTS.items():
            overloads = getattr(torch.ops.aten, name)
            for operator in (getattr(overloads, overload) for overload in overloads.overloads()):
                library.impl(operator, partial(pass_on, operator, first), _LAST_STOP.name, with_keyset=True)
        yield
