"""Megatron's options for `dtype=fp8`, and the cells that its floor does not cover."""

from collections.abc import Iterator
from typing import Any

from runners.cell import Cell
from runners.models.training.fp8_layers import TILE
from runners.obstacles import Unjudged

_WITHOUT_FLOOR = ("fp8_param", "fp8_param_gather", "fp8_dot_product_attention", "fp8_multi_head_attention")
_FROM_THE_TENSOR = ("tensorwise", "blockwise", "mxfp8")  # the recipes that scale by the present values


def fp8_options(cell: Cell) -> dict[str, Any]:
    """The backend's options, with fp8 turned on unless they or its `build` see to that."""
    given = cell.backend.options
    if not cell.dtype.fp8_products or given.get("fp8") or cell.backend.build:
        return given
    return {"fp8_recipe": "tensorwise", **given, "fp8": "hybrid"}


def token_multiple(cell: Cell) -> int:
    """What must divide the tokens on a rank, over which a weight's gradient is summed."""
    if not cell.dtype.fp8_products:
        return 1
    return 2 * TILE if fp8_options(cell).get("fp8_recipe") == "mxfp8" else TILE


def fp8_obstacles(cell: Cell) -> Iterator[str]:
    traits, options, multiple = cell.model.traits, fp8_options(cell), token_multiple(cell)
    attention = traits.num_heads * traits.head_size
    split = (attention, attention + 2 * traits.num_kv_heads * traits.head_size, *traits.mlp_sizes)
    for width in (traits.hidden_size, *(size // cell.layout.tp for size in split)):
        if width % multiple:
            yield f"Transformer Engine's fp8 needs widths that {multiple} divides, and a rank has {width}"
    if traits.moe_layers:
        yield Unjudged("Transformer Engine runs experts in fp8, and the floor keeps them in bf16")
    # Megatron's default is `delayed`, whose first step has scales of 1, where small gradients underflow.
    recipe = options.get("fp8_recipe", "delayed")
    if options.get("fp8") and recipe not in _FROM_THE_TENSOR:
        yield Unjudged(f"the fp8 floor has no {recipe} scaling; `options: {{fp8_recipe: tensorwise}}` runs")
    yield from (Unjudged(f"the fp8 floor has no {name}") for name in _WITHOUT_FLOOR if options.get(name))
