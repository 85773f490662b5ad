"""The measures of error. The floor and the cell are measured with the same ones."""

import math

import torch
from torch import Tensor

from runners.records import Record

_TINY = 1e-300
LEAST_SIZE = 1e-150  # of a divisor; its square is still above zero
_PLOTTED_POSITIONS = 64


class Errors(Record):
    typical: float  # the RMS over positions, or a parameter's relative L2
    worst: float = 0.0  # the worst position, or a parameter's worst row
    worst_index: int = 0  # of that row, or of the worst column
    column: float = 0.0  # the RMS over positions in the worst column
    element: float = 0.0  # the worst single value
    # The truth's largest row, or its largest column and value, in the units of their errors.
    peak: float = 0.0
    peak_element: float = 0.0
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
    sizes = truth.norm(dim=-1, keepdim=True)
    sizes = sizes.clamp(min=max(sizes.median().item(), _TINY))
    difference = values - truth
    errors = _over_positions(difference.norm(dim=-1) / sizes[:, 0], difference)
    # One wrong column among 50,000 hardly changes a position's norm, so columns are measured too.
    columns, element = _columns_and_peak(difference.div_(sizes))
    truth_columns, peak_element = _columns_and_peak(torch.div(truth, sizes, out=difference))
    return errors.but(
        column=columns.max().item(),
        worst_index=int(columns.argmax()),
        element=element,
        peak=truth_columns.max().item(),
        peak_element=peak_element,
    )


def _columns_and_peak(values: Tensor) -> tuple[Tensor, float]:
    """Each column's RMS, and the largest magnitude. This overwrites `values`."""
    return values.square_().mean(0).sqrt(), math.sqrt(values.max().item())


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
    rows = _row_norms(difference)
    difference.abs_()
    return Errors(
        typical=typical,
        worst=rows.max().item() / size,
        worst_index=int(rows.argmax()),
        peak=_row_norms(truth).max().item() / size,
        bias=along / size,
        shape=tuple(truth.shape),
        max_abs=difference.max().item(),
        mean_abs=difference.mean().item(),
    )


def _row_norms(values: Tensor) -> Tensor:
    return torch.atleast_2d(values).norm(dim=-1).flatten()
