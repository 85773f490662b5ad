"""The scale of a gradient or an update, pooled over parameters that one fault would scale together.

In 16 bits, 5% too large can lie within the noise of each parameter, and far beyond that of their mean.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from runners.judge.floors.parameter_floors import floor_of_sum
from runners.parameters import ParameterSet


@dataclass(frozen=True)
class Scale:
    excess: float  # 0.05 if the values are 5% too large
    floor: float

    @property
    def ratio(self) -> float:
        return abs(self.excess) / self.floor


@dataclass(frozen=True)
class ScalePool:
    name: str
    members: Mapping[str, Scale]

    @property
    def scale(self) -> Scale:
        """The members' mean, weighted by the inverse of the variance so that a noisy one hardly counts."""
        scales = self.members.values()
        least = min(scale.floor for scale in scales)
        weights = [(least / scale.floor) ** 2 for scale in scales]
        total = sum(weights)
        shares = [(weight / total, scale) for weight, scale in zip(weights, scales, strict=True)]
        excess = sum(share * scale.excess for share, scale in shares)
        return Scale(excess, floor_of_sum([share * scale.floor for share, scale in shares]))

    @property
    def explained(self) -> float:
        """How much of the members' errors one common factor accounts for, in floors."""
        return abs(self.scale.excess) * math.hypot(*(1 / scale.floor for scale in self.members.values()))

    def is_uniform(self, limit: float) -> bool:
        """Whether every member has the pool's factor, within its own noise."""
        excess = self.scale.excess
        reach = limit * max(1.0, abs(1 + excess))
        return all(abs(scale.excess - excess) <= reach * scale.floor for scale in self.members.values())


def pools(parameters: ParameterSet, scales: Mapping[str, Scale]) -> list[ScalePool]:
    """The model, each block, each role, and each parameter with its namesakes in the other blocks."""
    members: dict[str, dict[str, Scale]] = defaultdict(dict)
    for name, scale in scales.items():
        parameter = parameters[name]
        members["the whole model"][name] = scale
        members[f"every {parameter.role} parameter"][name] = scale
        if parameter.layer is not None:
            members[f"block {parameter.layer}"][name] = scale
            members[f"every block's {parameter.local_name}"][name] = scale
    return [ScalePool(name, held) for name, held in members.items() if len(held) > 1]


def best_explanation(candidates: list[ScalePool], scales: Mapping[str, Scale]) -> ScalePool | None:
    """The pool whose factor accounts for most of the errors, unless one parameter alone accounts for more."""
    best = max(candidates, key=lambda pool: pool.explained, default=None)
    if best and best.explained > max(scale.ratio for scale in scales.values()):
        return best
    return None
