"""Counts the products of Transformer Engine's linear layers, which torch's dispatcher never sees."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from runners.cell import Cell
from runners.observe.product_counts import FP8, dtype_name, report_product


@contextmanager
def counting_engine_products(cell: Cell) -> Iterator[None]:
    """Each such layer notes in `fp8`, as it starts a pass, whether it quantizes its factors."""
    engine = sys.modules.get("transformer_engine.pytorch")
    if not (engine and cell.dtype.fp8_products):
        yield
        return

    def count(layer: nn.Module, arguments: tuple[Any, ...], _output: Any) -> None:
        if arguments and isinstance(layer, engine.Linear | engine.LayerNormLinear | engine.LayerNormMLP):
            num_rows = arguments[0].shape[:-1].numel()
            for weight in layer.parameters():
                if weight.ndim == 2:
                    report_product(FP8 if layer.fp8 else dtype_name(weight.dtype), (num_rows, *weight.shape))

    with nn.modules.module.register_module_forward_hook(count):
        yield
