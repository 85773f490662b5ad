"""Whatever the optimizer, a parameter's first update must go against its gradient."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from runners.judge.findings import Finding, broken
from runners.judge.training.steps import Step
from runners.observe import spill

_LEAST_COSINE = 0.2
_BY_CHANCE = 5  # standard deviations of the cosine of an update that is all rounding


class Downhill:
    def __init__(self) -> None:
        self._waiting: dict[str, list[Tensor]] = {}  # the gradients of a parameter that has not moved yet
        self._moved: set[str] = set()

    def findings(self, step: Step, phase: str) -> Iterator[Finding]:
        for name in (name for name in step.gradients if name in step.after and name not in self._moved):
            weight, gradients = step.before[name], self._waiting.setdefault(name, [])
            gradients.append(step.gradients[name])
            update = spill.elementwise(torch.sub, step.after[name], weight)
            if not update.any():
                continue
            self._moved.add(name)
            # A momentum may hold the gradients of a warm-up's first steps.
            cosine = min(_cosine_across(update, gradient, weight) for gradient in self._waiting.pop(name))
            if cosine > max(_LEAST_COSINE, _BY_CHANCE / math.sqrt(weight.numel())):
                yield broken(
                    name, f"its update of {phase} goes uphill: along its gradient, and not against it"
                )


def _cosine_across(one: Tensor, other: Tensor, weight: Tensor) -> float:
    """Of the parts that are at right angles to the weight, which no decay changes."""
    size = spill.dot(weight, weight) or math.inf

    def product(left: Tensor, right: Tensor) -> float:
        return spill.dot(left, right) - spill.dot(left, weight) * spill.dot(right, weight) / size

    return product(one, other) / (math.sqrt(max(0.0, product(one, one) * product(other, other))) or math.inf)
