"""The measures of error. The floor and the cell are measured with the same ones."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from runners.records import Record

_TINY = 1e-300
_PLOTTED_POSITIONS = 64


class Errors(Record):
    typical: float  # the RMS over positions, or a parameter's relative L2
    worst: float = 0.0  # the worst position
    bias: float = 0.0  # a parameter's error along the truth: 0.05 if it is 5% too large
    shape: tuple[int, ...] = ()  # of a parameter
    max_abs: float = 0.0
    mean_abs: float = 0.0
    by_position: tuple[float, ...] = ()  # the largest error in each range of positions, for plots


def at_least(floor: float, least: float) -> float:
    return floor if math.isnan(floor) else max(floor, least)


def activation_errors(values: Tensor, truth: Tensor) -> Errors:
    """Measure each position's error relative to its own norm, so that huge positions do not hide the rest.

    A norm below the median is replaced by the median, so that near-zero positions do not inflate the error.
    """
    sizes = truth.norm(dim=-1)
    difference = values - truth
    return _over_positions(
        difference.norm(dim=-1) / sizes.clamp(min=max(sizes.median().item(), _TINY)), difference
    )


def absolute_errors(values: Tensor, truth: Tensor) -> Errors:
    difference = values - truth
    return _over_positions(difference.abs().amax(-1), difference)


def _over_positions(errors: Tensor, difference: Tensor) -> Errors:
    size = difference.abs()
    return Errors(
        typical=errors.square().mean().sqrt().item(),
        worst=errors.max().item(),
        max_abs=size.max().item(),
        mean_abs=size.mean().item(),
        by_position=tuple(
            part.max().item() for part in errors.tensor_split(min(len(errors), _PLOTTED_POSITIONS))
        ),
    )


def parameter_errors(values: Tensor, truth: Tensor, size: float) -> Errors:
    difference = values - truth
    along = torch.dot(difference.flatten(), truth.flatten()).item() / max(truth.norm().item(), _TINY)
    typical = difference.norm().item() / size
    difference.abs_()
    return Errors(
        typical=typical,
        bias=along / size,
        shape=tuple(truth.shape),
        max_abs=difference.max().item(),
        mean_abs=difference.mean().item(),
    )


def parameter_size(truth: Tensor, peers: Iterable[Tensor]) -> float:
    """The divisor of a parameter's error: the joint norm of its truth and its `sized_with` peers."""
    others = [peer.norm().item() for peer in peers]
    return max(sum(norm**2 for norm in [truth.norm().item(), *others]) ** 0.5, _TINY**0.5)
