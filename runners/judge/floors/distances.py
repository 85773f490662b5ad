"""The measures of error. The floor and the cell are measured with the same ones."""

import math

import torch
from torch import Tensor

from runners.base.records import Record
from runners.observe import spill

_TINY = 1e-300
LEAST_SIZE = 1e-150  # of a divisor; its square is still above zero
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


def at_least(floor: float, least: float) -> float:
    return floor if math.isnan(floor) else max(floor, least)


def activation_errors(values: Tensor, truth: Tensor) -> Errors:
    """Measure each position's error relative to its own norm, so that huge positions do not hide the rest.

    A norm below the median is replaced by the median, so that near-zero positions do not inflate the error.
    """
    sizes = truth.norm(dim=-1, keepdim=True)
    sizes = sizes.clamp(min=max(sizes.median().item(), _TINY))
    rows, magnitudes, own, true = [], _Magnitudes(), _Columns(), _Columns()
    for part in spill.parts(truth.shape):
        difference = magnitudes.add(values[part] - truth[part])
        rows.append(difference.norm(dim=-1))
        own.add(difference.div_(sizes[part]))
        true.add(torch.div(truth[part], sizes[part], out=difference))
    return _over_positions(torch.cat(rows) / sizes[:, 0], magnitudes).but(
        # One wrong column among 50,000 hardly changes a position's norm, so columns are measured too.
        column=own.rms.max().item(),
        worst_index=int(own.rms.argmax()),
        element=own.peak,
        peak=true.rms.max().item(),
        peak_element=true.peak,
    )


class _Magnitudes:
    """The largest and the mean, over the parts of a tensor. A NaN in any part stays."""

    def __init__(self) -> None:
        self._largest: list[Tensor] = []
        self._total, self._count = 0.0, 0

    def add(self, difference: Tensor) -> Tensor:
        """Returns the part's magnitudes, which overwrite it."""
        self._largest.append(difference.abs_().max())
        self._total, self._count = self._total + difference.sum().item(), self._count + difference.numel()
        return difference

    @property
    def figures(self) -> dict[str, float]:
        return {"max_abs": torch.stack(self._largest).max().item(), "mean_abs": self._total / self._count}


class _Columns:
    def __init__(self) -> None:
        self._squares, self._largest, self._num_rows = torch.zeros(()), torch.zeros(()), 0

    def add(self, rows: Tensor) -> None:
        """This overwrites `rows`."""
        self._squares = self._squares + rows.square_().sum(0)
        self._largest, self._num_rows = torch.maximum(self._largest, rows.max()), self._num_rows + len(rows)

    @property
    def rms(self) -> Tensor:
        return (self._squares / self._num_rows).sqrt()

    @property
    def peak(self) -> float:
        return self._largest.sqrt().item()


def absolute_errors(values: Tensor, truth: Tensor) -> Errors:
    magnitudes = _Magnitudes()
    return _over_positions(magnitudes.add(values - truth).amax(-1), magnitudes)


def _over_positions(errors: Tensor, magnitudes: _Magnitudes) -> Errors:
    # The ranges are those of `tensor_split`: the first ones are a position longer.
    size, num_longer = divmod(len(errors), min(len(errors), _PLOTTED_POSITIONS))
    longer, shorter = errors.tensor_split([num_longer * (size + 1)])
    return Errors(
        rms=errors.square().mean().sqrt().item(),
        worst=errors.max().item(),
        by_position=(*longer.view(-1, size + 1).amax(1).tolist(), *shorter.view(-1, size).amax(1).tolist()),
        **magnitudes.figures,
    )


def parameter_errors(values: Tensor, truth: Tensor, size: float) -> Errors:
    """`values` may have any dtype."""
    along, own, true, magnitudes = 0.0, [], [], _Magnitudes()
    for part in spill.parts(truth.shape):
        difference = values[part].double() - (expected := truth[part].double())
        along += torch.dot(difference.flatten(), expected.flatten()).item()
        own.append(_row_norms(magnitudes.add(difference)))
        true.append(_row_norms(expected))
    rows, true_rows = torch.cat(own), torch.cat(true)
    return Errors(
        rms=torch.linalg.vector_norm(rows).item() / size,
        worst=rows.max().item() / size,
        worst_index=int(rows.argmax()),
        peak=true_rows.max().item() / size,
        scale_error=along / max(torch.linalg.vector_norm(true_rows).item(), _TINY) / size,
        shape=tuple(truth.shape),
        **magnitudes.figures,
    )


def _row_norms(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dim=-1 if values.ndim else None).flatten()
