"""What the error of a gradient or an update is measured against.

A measured error can be low by luck, especially in a small parameter, so each floor gets a lower bound.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from runners.judge.floors.distances import LEAST_SIZE, Errors, at_least
from runners.parameters import ParameterSet

_FEW_ELEMENTS = 1024
# Rounding errors within a parameter are correlated, so about this many elements count as one sample.
_CORRELATED = 16
# A true gradient that is this much smaller than its block's is zero, but for fp64's rounding.
_ZERO = 1e-10


@dataclass(frozen=True)
class ParameterFloor:
    overall: float  # for the relative L2 error
    scale: float | None = None  # for the part of that error which lies along the truth
    row: float | None = None  # for the worst row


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
    def __init__(self, parameters: ParameterSet, errors: Mapping[str, Errors], least: float) -> None:
        self._parameters, self._errors, self._least = parameters, errors, least
        self._in_every_layer = defaultdict(list)
        shares = defaultdict(list)  # of the error that lies along the truth, by whether it is a matrix's
        self._to_weight: dict[str, float] = {}  # a tiny bias's absolute error, over that of its weight
        for name, own in errors.items():
            weight = errors.get(name.removesuffix("bias") + "weight")
            if weight and weight.mean_abs and math.prod(own.shape) <= _CORRELATED:
                self._to_weight[name] = own.mean_abs / weight.mean_abs
            self._in_every_layer[parameters[name].local_name].append(own.rms)
            if 0 < own.rms < math.inf:
                shares[len(own.shape) > 1].append(own.scale_error / own.rms)
        self._usual_share = {key: _rms(found) for key, found in shares.items()}

    def __getitem__(self, name: str) -> ParameterFloor:
        return ParameterFloor(self._overall(name), self._scale(name), self._row(name))

    def _overall(self, name: str) -> float:
        """A small parameter gets at least the median error of the parameters with its name in all layers."""
        errors = self._errors[name]
        usual = (
            statistics.median(self._in_every_layer[self._parameters[name].local_name])
            if math.prod(errors.shape) < _FEW_ELEMENTS
            else 0
        )
        return at_least(errors.rms, max(self._least, usual, self._by_its_weight(name)))

    def _by_its_weight(self, name: str) -> float:
        """A bias of a few values, as a router's, can by luck be small itself and have a small error too.

        Its error stands to that of its weight alike in all layers, so that ratio is pooled.
        """
        if not (own := self._to_weight.get(name)):
            return 0.0
        kind = self._parameters[name].local_name
        ratios = [
            ratio for each, ratio in self._to_weight.items() if self._parameters[each].local_name == kind
        ]
        return self._errors[name].rms * _rms(ratios) / own

    def _scale(self, name: str) -> float:
        """What lay along the truth in the floor's runs, and at least the usual share of its error.

        That is the RMS share among all matrices (or all vectors), or what chance gives one of its size.
        """
        errors = self._errors[name]
        overall = at_least(errors.rms, self._by_its_weight(name))
        num_elements: float = math.prod(errors.shape)
        if len(errors.shape) > 1 and errors.peak > _ZERO:
            # Where a few rows hold most of the gradient, only their elements count.
            num_elements = min(num_elements, errors.shape[-1] / errors.peak**2)
        by_chance = min(1.0, math.sqrt(_CORRELATED / num_elements))
        share = max(by_chance, self._usual_share.get(len(errors.shape) > 1, 0.0))
        return at_least(overall * share, max(abs(errors.scale_error), errors.scale_spread, self._least))

    def _row(self, name: str) -> float | None:
        """At least what the largest row would have, if it were as wrong as the whole."""
        errors = self._errors[name]
        if len(errors.shape) < 2 or errors.peak < _ZERO:
            return None
        return at_least(errors.worst, errors.peak * self._overall(name))


def _rms(values: list[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))
