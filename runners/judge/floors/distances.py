"""The measures of error, which serve the floor and the cell alike, and the least that a floor can be."""

import math

import torch
from torch import Tensor

from runners.base.records import Record
from runners.observe import spill

_TINY = 1e-300
LEAST_SIZE = 1e-150  # of a divisor; its square is still above zero
LEAST_LOSS_FLOOR = torch.finfo(torch.float32).eps  # a loss is computed in fp32, whatever the dtype
LEAST_ROUTER_FLOOR = 1e-7
LEAST_IN_EPS = 0.25  # the usual relative error of rounding once, in units of the dtype's epsilon
FP32_ROUNDING = LEAST_IN_EPS * torch.finfo(torch.float32).eps
_PLOTTED_POSITIONS = 64


class Errors(Record):
    rms: float  # the RMS over positions, or a parameter's relative L2
    worst: float = 0.0  # the worst position, or a parameter's worst row
    worst_index: int = 0  # of that row, or of the worst column
    column: float = 0.0  # the RMS over positions in the worst column
    element: float = 0.0  # the worst single value
    # The truth's largest row, or its largest column and value, in the units of their errors.
    peak: float = 0.0
    peak_element: float = 0.0
    scale_error: float = 0.0  # a parameter's error along the truth: 0.05 if it is 5% too large
    scale_spread: float = 0.0  # the RMS of `scale_error`, where the floor ran several times
    shape: tuple[int, ...] = ()  # of a parameter
    max_abs: float = 0.0
    mean_abs: float = 0.0
    by_position: tuple[float, ...] = ()  # the largest error in each range of positions, for plots

    @property
    def across(self) -> float:
        """The part of a parameter's error at right angles to the truth, which no wrong factor causes."""
        return math.sqrt(max(0.0, (self.rms - self.scale_error) * (self.rms + self.scale_error)))


def at_least(floor: float, least: float) -> float:
    """The larger of the two. A NaN floor stays, so that an overflow of the reference is reported."""
    return floor if math.isnan(floor) else max(floor, least)


class _Running:
    """The mean over `dim` and the largest of magnitudes that come a few rows at a time. A NaN stays."""

    def __init__(self, dim: int | None = None) -> None:
        self._dim = dim
        self._count = 0
        self._total = torch.zeros((), dtype=torch.float64)
        self.largest = torch.zeros(())

    def add(self, magnitudes: Tensor) -> None:
        self._count += magnitudes.numel() if self._dim is None else magnitudes.shape[self._dim]
        self._total = self._total + magnitudes.sum(self._dim)
        self.largest = torch.maximum(self.largest, magnitudes.max())

    @property
    def mean(self) -> Tensor:
        return self._total / self._count


def activation_errors(values: Tensor, truth: Tensor) -> Errors:
    """The errors of [positions, width], each position's relative to its own norm: huge ones hide no others.

    A norm below the median is replaced by the median, so that near-zero positions do not inflate the error.
    """
    sizes = truth.norm(dim=-1, keepdim=True)
    sizes = sizes.clamp(min=max(sizes.median().item(), _TINY))
    norms, magnitudes = [], _Running()
    error_squares, true_squares = _Running(dim=0), _Running(dim=0)
    for rows in spill.parts(truth.shape):
        # One buffer is overwritten throughout, since logits can take gigabytes.
        buffer = (values[rows] - truth[rows]).abs_()
        magnitudes.add(buffer)
        norms.append(buffer.norm(dim=-1))
        error_squares.add(buffer.div_(sizes[rows]).square_())
        true_squares.add(torch.div(truth[rows], sizes[rows], out=buffer).square_())
    # One wrong column among 50,000 hardly changes a position's norm, so columns are measured too.
    columns = error_squares.mean.sqrt()
    return _over_positions(torch.cat(norms) / sizes[:, 0], magnitudes).but(
        column=columns.max().item(),
        worst_index=int(columns.argmax()),
        element=error_squares.largest.sqrt().item(),
        peak=true_squares.mean.sqrt().max().item(),
        peak_element=true_squares.largest.sqrt().item(),
    )


def absolute_errors(values: Tensor, truth: Tensor) -> Errors:
    """The errors of [positions, width], where a position's is its largest absolute difference."""
    difference, magnitudes = (values - truth).abs_(), _Running()
    magnitudes.add(difference)
    return _over_positions(difference.amax(-1), magnitudes)


def _over_positions(errors: Tensor, magnitudes: _Running) -> Errors:
    # The ranges are those of `tensor_split`: the first ones are a position longer.
    size, num_longer = divmod(len(errors), min(len(errors), _PLOTTED_POSITIONS))
    longer, shorter = errors.tensor_split([num_longer * (size + 1)])
    return Errors(
        rms=errors.square().mean().sqrt().item(),
        worst=errors.max().item(),
        by_position=(*longer.view(-1, size + 1).amax(1).tolist(), *shorter.view(-1, size).amax(1).tolist()),
        max_abs=magnitudes.largest.item(),
        mean_abs=magnitudes.mean.item(),
    )


def parameter_errors(values: Tensor, truth: Tensor, size: float) -> Errors:
    """The errors of a gradient or an update of any shape and dtype, relative to the norm `size`."""
    product = 0.0  # of the error with the truth
    error_norms, true_norms, magnitudes = [], [], _Running()
    for rows in spill.parts(truth.shape):
        expected = truth[rows].double()
        difference = values[rows].double() - expected
        product += torch.dot(difference.flatten(), expected.flatten()).item()
        magnitudes.add(difference.abs_())
        error_norms.append(torch.linalg.vector_norm(difference, dim=-1).flatten())
        true_norms.append(torch.linalg.vector_norm(expected, dim=-1).flatten())
    row_errors, true_rows = torch.cat(error_norms), torch.cat(true_norms)
    return Errors(
        rms=torch.linalg.vector_norm(row_errors).item() / size,
        worst=row_errors.max().item() / size,
        worst_index=int(row_errors.argmax()),
        peak=true_rows.max().item() / size,
        scale_error=product / max(torch.linalg.vector_norm(true_rows).item(), _TINY) / size,
        shape=tuple(truth.shape),
        max_abs=magnitudes.largest.item(),
        mean_abs=magnitudes.mean.item(),
    )
