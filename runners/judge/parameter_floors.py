"""The floors of gradients and updates.

A measured error can be low by luck, especially in a small parameter, so each floor gets a lower bound.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping

from runners.judge.distances import at_least
from runners.judge.reference import Reference, floor_key
from runners.observe.pieces import Kind
from runners.parameters import ParameterSet

_FEW_ELEMENTS = 1024
# Rounding errors within a parameter are correlated, so about this many elements count as one sample.
_CORRELATED = 16


class ParameterFloors:
    def __init__(
        self,
        parameters: ParameterSet,
        reference: Reference,
        phase: str,
        kind: Kind,
        least: float,
        extra: Mapping[str, float],
    ) -> None:
        names = reference.truth[phase].names(kind)
        self._errors = {name: reference.floors[floor_key(phase, kind, name)] for name in names}
        self._parameters, self._least, self._extra = parameters, least, extra
        self._in_every_layer = defaultdict(list)
        self._worst_bias = {True: least, False: least}  # keyed by whether the parameter is a matrix
        for name, errors in self._errors.items():
            self._in_every_layer[self._parameters[name].local_name].append(errors.typical)
            is_matrix = len(errors.shape) > 1
            self._worst_bias[is_matrix] = max(self._worst_bias[is_matrix], abs(errors.bias))

    def overall(self, name: str) -> float:
        """The floor for the parameter's relative L2 error.

        A small parameter gets at least the median error of the parameters with its name across the layers.
        """
        errors = self._errors[name]
        usual = (
            statistics.median(self._in_every_layer[self._parameters[name].local_name])
            if math.prod(errors.shape) < _FEW_ELEMENTS
            else 0
        )
        return at_least(errors.typical, max(self._least, usual)) + self._extra.get(name, 0.0)

    def scale(self, name: str) -> float:
        """The floor for the part of the parameter's error that lies along the truth.

        It is the worst such error among all matrices (or all vectors), or, if larger, the share of the
        parameter's overall error that would lie along the truth by chance.
        """
        errors = self._errors[name]
        by_chance = errors.typical * min(1.0, math.sqrt(_CORRELATED / math.prod(errors.shape)))
        return at_least(by_chance, self._worst_bias[len(errors.shape) > 1]) + self._extra.get(name, 0.0)
