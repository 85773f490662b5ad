"""Whatever the optimizer, a parameter's first update must go against its gradient."""

import math
import statistics
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from runners.judge.findings import Finding, broken
from runners.judge.training.steps import Step
from runners.judge.training.updates import fresh_updates
from runners.observe import spill

_LEAST_COSINE = 0.2
_LEAST_DESCENT = 0.01  # as a cosine, in the mean over an optimizer's parameters
_BY_CHANCE = 5  # standard deviations of the cosine of an update that is all rounding


class Downhill:
    def __init__(self, loaded: Mapping[str, Mapping[str, Tensor]]) -> None:
        """`loaded` is each parameter's state before the first step."""
        self._loaded = loaded
        self._waiting: dict[str, list[Tensor]] = {}  # the gradients of a parameter that has not moved yet
        self._cosines: dict[str, float] = {}  # of each first update with its gradient

    def findings(self, step: Step, phase: str) -> Iterator[Finding]:
        names = [name for name in step.gradients if name in step.after and name not in self._cosines]
        # A loaded momentum may point anywhere, so the same optimizer is asked without it.
        fresh = fresh_updates(step) if any(self._loaded.get(name) for name in names) else {}
        for name in names:
            weight, gradients = step.before[name], self._waiting.setdefault(name, [])
            gradients.append(step.gradients[name])
            update = spill.elementwise(torch.sub, step.after[name], weight)
            if self._loaded.get(name):
                update = fresh.get(name, 0 * update)
            if not update.any():
                continue
            # A momentum may hold the gradients of a warm-up's first steps.
            cosine = min(_cosine_across(update, gradient, weight) for gradient in self._waiting.pop(name))
            self._cosines[name] = cosine
            if cosine > max(_LEAST_COSINE, _BY_CHANCE / math.sqrt(weight.numel())):
                yield broken(
                    name, f"its update of {phase} goes uphill: along its gradient, and not against it"
                )

    def idle(self, step: Step) -> Iterator[Finding]:
        """After the last step. A class that ignores the gradient agrees with itself."""
        for other in step.other_optimizers:
            names = [name for name in other.names if name in step.gradients and step.gradients[name].any()]
            if names and statistics.fmean(self._cosines.get(name, 0.0) for name in names) > -_LEAST_DESCENT:
                yield broken(
                    names[0], f"the first update of {other.class_name} does not go against the gradient"
                )


def _cosine_across(one: Tensor, other: Tensor, weight: Tensor) -> float:
    """Of the parts that are at right angles to the weight, which no decay changes."""
    size = spill.dot(weight, weight) or math.inf

    def product(left: Tensor, right: Tensor) -> float:
        return spill.dot(left, right) - spill.dot(left, weight) * spill.dot(right, weight) / size

    return product(one, other) / (math.sqrt(max(0.0, product(one, one) * product(other, other))) or math.inf)
