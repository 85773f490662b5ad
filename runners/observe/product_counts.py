"""Counts the matrix products that a rank runs. They show its dtype, and how much of the model it computes."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runners.base.records import Record
from runners.cell import Cell
from runners.observe.fp8_errors import Fp8Watch, LayerErrors
from runners.observe.sink import Sink

# The products of linear layers, each with the position of its first factor. Attention scores are left out,
# since many kernels widen them.
_PRODUCTS = {"mm": 0, "addmm": 1, "_scaled_mm": 0, "_scaled_mm_v2": 0}
FP8 = "float8"  # in any of its formats
# The dispatcher's last stop before the device's kernel. Autocast and DTensor have done their part by then, so
# a product is seen once, as it really runs. A dispatch mode or the profiler would slow every other operator.
_LAST_STOP = torch.DispatchKey.BackendSelect
_counters: list[Callable[[str, Sequence[int]], None]] = []  # of the phase that is being counted


class Work(Record):
    multiplications: dict[str, int]  # in the blocks' linear layers, by torch's name for the dtype
    # Those of products as wide as the vocabulary. They are the head's, unless a block has that width too.
    like_head: dict[str, int]
    positions: int  # for which the rank reported logits, with padding
    fp8_layers: dict[str, LayerErrors] = {}


def work_file(folder: Path, phase: str, rank: int) -> Path:
    return folder / f"{phase}.rank{rank}.work.json"


@contextmanager
def counting_work(cell: Cell, sink: Sink, path: Path) -> Iterator[None]:
    share = cell.model.traits.vocab_size / cell.layout.tp
    vocabulary = {cell.model.traits.vocab_size, math.floor(share), math.ceil(share)}
    vocabulary.discard(cell.model.traits.hidden_size)
    in_blocks, like_head = Counter[str](), Counter[str]()
    # Under tp, a layer may sum over the ranks before it returns.
    fp8, measures_layers = Fp8Watch(), cell.dtype.fp8_products and cell.layout.tp == 1

    def count(dtype: str, sizes: Sequence[int]) -> None:
        if sink.counts_products and not fp8.is_measuring:
            fp8.saw_fp8 |= dtype == FP8
            counts = like_head if vocabulary.intersection(sizes) else in_blocks
            counts[dtype] += math.prod(sizes)

    _counters.append(count)
    try:
        with _watching_products(), fp8.watching() if measures_layers else nullcontext():
            yield
    finally:
        _counters.remove(count)
    work = Work(multiplications=in_blocks, like_head=like_head, positions=sink.num_positions)
    work.but(fp8_layers=fp8.errors()).write(path)


def report_product(dtype: str, sizes: Sequence[int]) -> None:
    """`sizes` are its three dimensions. A backend calls this for a product that does not go through torch."""
    for count in _counters:
        count(dtype, sizes)


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return FP8 if name.startswith(FP8) else name


@contextmanager
def _watching_products() -> Iterator[None]:
    thread = threading.local()

    def pass_on(operator: Any, first: int, keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Tensor:
        # A CPU's fp8 product widens its factors and calls `mm`, which is no second product.
        is_nested, thread.is_in_product = getattr(thread, "is_in_product", False), True
        try:
            result = operator.redispatch(keys.remove(_LAST_STOP), *args, **kwargs)
        finally:
            thread.is_in_product = is_nested
        if not (is_nested or keys.has(torch.DispatchKey.Meta)):  # DTensor works out shapes with no data
            left, right = args[first : first + 2]
            report_product(dtype_name(left.dtype), (*left.shape, right.shape[1]))
        return result

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, first in _PRODUCTS.items():
            overloads = getattr(torch.ops.aten, name, None)  # an older torch has no `_scaled_mm_v2`
            for overload in overloads.overloads() if overloads else ():
                operator = getattr(overloads, overload)
                library.impl(operator, partial(pass_on, operator, first), _LAST_STOP.name, with_keyset=True)
        yield
