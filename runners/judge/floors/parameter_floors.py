"""The floors of gradients and updates.

A measured error can be low by luck, especially in a small parameter, so each floor gets a lower bound.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from runners.judge.floors.distances import LEAST_SIZE, Errors, at_least
from runners.parameters import ParameterSet

_FEW_ELEMENTS = 1024  # a smaller parameter gets at least the median error of its namesakes in all layers
# Rounding errors within a parameter are correlated, so about this many elements count as one sample.
_CORRELATED = 16
# A true gradient that is this much smaller than its block's is zero, but for fp64's rounding.
_ZERO = 1e-10
_MOST_NOISIER = 2  # times the floor of a scale
# Between two parameters' errors. They share the rounding of the activations and of their gradients.
_CORRELATION = 0.5


@dataclass(frozen=True)
class ParameterFloor:
    overall: float  # for the relative L2 error
    scale: float | None = None  # for the part of that error which lies along the truth
    row: float | None = None  # for the worst row

    def for_run(self, errors: Errors) -> "ParameterFloor":
        """A run with more noise across the truth than the floor's has more along it, so `scale` rises."""
        if self.scale and errors.across > self.overall:
            return replace(self, scale=self.scale * min(errors.across / self.overall, _MOST_NOISIER))
        return self


def floor_of_sum(floors: Sequence[float]) -> float:
    """The floor of a sum of parameters' errors, which are partly correlated."""
    return math.sqrt(_CORRELATION * sum(floors) ** 2 + (1 - _CORRELATION) * math.hypot(*floors) ** 2)


def gradient_sizes(parameters: ParameterSet, norms: Mapping[str, float]) -> dict[str, float]:
    """The divisor of each gradient's error: the joint norm of its truth and its `sized_with` peers.

    A true gradient can be zero, as that of the queries is when every token attends only to itself. A correct
    kernel then returns rounding noise, whose size follows the other gradients of the block.
    """
    in_block = defaultdict(list)
    for name, norm in norms.items():
        in_block[parameters[name].layer].append(norm)
    sizes = {}
    for name, norm in norms.items():
        size = math.hypot(norm, *(norms.get(peer, 0.0) for peer in parameters[name].sized_with))
        block = math.hypot(*in_block[parameters[name].layer])
        sizes[name] = max(size if size > _ZERO * block else block, LEAST_SIZE)
    return sizes


class ParameterFloors:
    """Each parameter's floors, from `errors`, which are those of the reference in the cell's dtype."""

    def __init__(self, parameters: ParameterSet, errors: Mapping[str, Errors], least: float) -> None:
        self._errors = errors
        self._least = least
        self._kinds = {name: parameters[name].local_name for name in errors}
        self._to_weight: dict[str, float] = {}  # a tiny bias's absolute error, over that of its weight
        shares = defaultdict(list)  # of the error that lies along the truth, by whether it is a matrix's
        for name, own in errors.items():
            weight = errors.get(name.removesuffix("bias") + "weight")
            if weight and weight.mean_abs and math.prod(own.shape) <= _CORRELATED:
                self._to_weight[name] = own.mean_abs / weight.mean_abs
            if 0 < own.rms < math.inf:
                shares[len(own.shape) > 1].append(own.scale_error / own.rms)
        self._usual_share = {is_matrix: rms(values) for is_matrix, values in shares.items()}

    def __getitem__(self, name: str) -> ParameterFloor:
        errors = self._errors[name]
        by_weight = self._by_its_weight(name)
        usual = 0.0
        if math.prod(errors.shape) < _FEW_ELEMENTS:
            usual = statistics.median(self._errors[other].rms for other in self._in_every_layer(name))
        overall = at_least(errors.rms, max(self._least, usual, by_weight))
        row = None
        if len(errors.shape) > 1 and errors.peak >= _ZERO:
            # At least what the largest row would have, if it were as wrong as the whole.
            row = at_least(errors.worst, errors.peak * overall)
        return ParameterFloor(overall, self._scale(errors, at_least(errors.rms, by_weight)), row)

    def _in_every_layer(self, name: str) -> list[str]:
        return [other for other, kind in self._kinds.items() if kind == self._kinds[name]]

    def _by_its_weight(self, name: str) -> float:
        """The bound for a bias of a few values, as a router's, whose size and error both vary by luck.

        Its error over its weight's error is about the same in every layer, so use the RMS over the layers.
        """
        if not self._to_weight.get(name):
            return 0.0
        ratios = [self._to_weight[other] for other in self._in_every_layer(name) if other in self._to_weight]
        return self._errors[name].rms * rms(ratios) / self._to_weight[name]

    def _scale(self, errors: Errors, overall: float) -> float:
        """The error along the truth in the floor's runs, and at least the usual share of `overall`.

        That is the RMS share among all matrices (or all vectors), or what chance gives one of its size.
        """
        num_elements: float = math.prod(errors.shape)
        if len(errors.shape) > 1 and errors.peak > _ZERO:
            # Where a few rows hold most of the gradient, only their elements count.
            num_elements = min(num_elements, errors.shape[-1] / errors.peak**2)
        by_chance = min(1.0, math.sqrt(_CORRELATED / num_elements))
        share = max(by_chance, self._usual_share.get(len(errors.shape) > 1, 0.0))
        return at_least(overall * share, max(abs(errors.scale_error), errors.scale_spread, self._least))


def rms(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))
