"""The scale of a gradient or an update, pooled over parameters that one fault would scale together.

In 16 bits, 5% too large can lie within the noise of each parameter, and far beyond that of their mean.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from runners.parameters import ParameterSet

# Parameters share the rounding of the activations and of the gradients that flow through them all.
_CORRELATION = 0.5


@dataclass(frozen=True)
class Scale:
    excess: float  # 0.05 if the values are 5% too large
    floor: float

    @property
    def ratio(self) -> float:
        return abs(self.excess) / self.floor


@dataclass(frozen=True)
class Pool:
    name: str
    members: Mapping[str, Scale]

    @property
    def _weights(self) -> list[float]:
        """By the inverse of the variance, so that a noisy member hardly counts."""
        least = min(scale.floor for scale in self.members.values())
        weights = [(least / scale.floor) ** 2 for scale in self.members.values()]
        total = sum(weights)
        return [weight / total for weight in weights]

    @property
    def scale(self) -> Scale:
        weighted = list(zip(self._weights, self.members.values(), strict=True))
        floors = [weight * scale.floor for weight, scale in weighted]
        variance = _CORRELATION * sum(floors) ** 2 + (1 - _CORRELATION) * math.hypot(*floors) ** 2
        return Scale(sum(weight * scale.excess for weight, scale in weighted), math.sqrt(variance))

    @property
    def furthest(self) -> str:
        return max(self.members, key=lambda name: self.members[name].ratio)

    @property
    def explained(self) -> float:
        """How much of the members' errors one common factor accounts for, in floors."""
        return abs(self.scale.excess) * math.hypot(*(1 / scale.floor for scale in self.members.values()))

    def is_uniform(self, limit: float) -> bool:
        """Whether every member has the pool's factor, within its own noise."""
        excess = self.scale.excess
        reach = limit * max(1.0, abs(1 + excess))
        return all(abs(scale.excess - excess) <= reach * scale.floor for scale in self.members.values())


def pools(parameters: ParameterSet, scales: Mapping[str, Scale]) -> list[Pool]:
    """The model, each block, each role, and each parameter with its namesakes in the other blocks."""
    members: dict[str, dict[str, Scale]] = defaultdict(dict)
    for name, scale in scales.items():
        for pool in _pool_names(parameters, name):
            members[pool][name] = scale
    return [Pool(name, held) for name, held in members.items() if len(held) > 1]


def _pool_names(parameters: ParameterSet, name: str) -> Iterator[str]:
    parameter = parameters[name]
    yield "the whole model"
    yield f"every {parameter.role} parameter"
    if parameter.layer is not None:
        yield f"block {parameter.layer}"
        yield f"every block's {parameter.local_name}"


def best_explanation(candidates: list[Pool], scales: Mapping[str, Scale]) -> Pool | None:
    """The pool whose factor accounts for most of the errors, unless one parameter alone accounts for more."""
    best = max(candidates, key=lambda pool: pool.explained, default=None)
    if best and best.explained > max(scale.ratio for scale in scales.values()):
        return best
    return None
