"""Questions about autograd's graph between a script's loss and its model's outputs."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from torch.autograd.graph import GradientEdge

from runners.trace.loss_record import Rounding


def rounding_between(roots: Collection[Any], barriers: Collection[Any]) -> Rounding:
    if not any(map(_is_16_bit, nodes_between(roots, barriers))):
        return "none"
    wide = nodes_between(roots, barriers, stops_at=_is_16_bit)
    ends = (earlier for node in wide for earlier, _ in node.next_functions)
    return "some terms" if any(end in barriers for end in ends) else "all"


def before_cast(edge: GradientEdge) -> GradientEdge:
    """accelerate hands out a copy of each 16-bit output in fp32."""
    earlier, result = edge.node.next_functions[0]
    return GradientEdge(earlier, result) if earlier and edge.node.name() == "ToCopyBackward0" else edge


def _is_16_bit(node: Any) -> bool:
    """Whether one of its results is. autograd has no public getter for their dtypes."""
    return any(result.dtype.itemsize < 4 for result in node._input_metadata)


def nodes_between(
    roots: Iterable[Any], barriers: Collection[Any], stops_at: Callable[[Any], bool] = lambda _: False
) -> Iterator[Any]:
    waiting, seen = list(roots), set(barriers)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and not stops_at(node):
            yield node
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
