"""Judges the weight decay: the part of an update's error that lies along the weight.

A usual decay is a thousandth of Adam's update, and so below the floor of the whole. But rounding points in no
direction, and little of it lies along the weight.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from runners.judge.findings import Finding, failures
from runners.judge.floors.distances import FP32_ROUNDING, LEAST_SIZE
from runners.observe import spill
from runners.recipe import Recipe

_MARGIN = 2  # over the limit, by which a lost decay should fail


@dataclass(frozen=True)
class Decay:
    """One parameter's in one step. All figures are shares of the weight."""

    name: str
    due: float  # the learning rate times the weight decay
    error: float  # how much more the weight shrank than it should have
    noise: float  # the part of the floor that grows with the rate
    rounding: float  # the part that does not: that of the master, and of the factor 1 - rate × decay

    @classmethod
    def of(
        cls, name: str, weight: Tensor, update: Tensor, expected: Tensor, floor: float, recipe: Recipe
    ) -> "Decay":
        """`floor` is that of the whole update, as an L2 norm."""
        size = max(spill.exact_norm(weight), LEAST_SIZE)
        along = spill.dot(expected, weight) / size
        cosine = abs(along) / max(expected.norm().item(), LEAST_SIZE)
        share = min(1.0, cosine + 2 / math.sqrt(weight.numel()))
        of_master = min(floor / size, 2 * FP32_ROUNDING)
        # Plain Adam adds its decay to the gradient, where it turns the whole update.
        due = 0.0 if recipe.optimizer == "adam" else recipe.lr * recipe.decay_of(name, weight.ndim)
        return cls(
            name,
            due,
            (along - spill.dot(update, weight) / size) / size,
            share * (floor / size - of_master),
            share * of_master + FP32_ROUNDING,
        )

    @property
    def floor(self) -> float:
        return self.noise + self.rounding


def with_decay_findings(
    findings: list[Finding], decays: Sequence[Decay], limit: float, noun: str
) -> list[Finding]:
    """Adds a finding for each decay. An update that is wrong in another way says nothing about its decay."""
    wrong, added = {finding.where for finding in failures(findings)}, []
    lost = {
        decay.name for decay in decays if decay.due and math.isclose(-decay.error, decay.due, rel_tol=0.2)
    }
    for decay in (decay for decay in decays if decay.name in lost or decay.name not in wrong):
        what = f"its {noun} decays it by {decay.due + decay.error:.3g}, not {decay.due:.3g}"
        added.append(Finding(decay.name, what, abs(decay.error), decay.floor, limit, rule="scale"))
    return [
        replace(finding, what=f"its {noun} has no weight decay")
        if finding.where in lost and finding.rule
        else finding
        for finding in (*findings, *added)
    ]


def factor_to_see(decays: Sequence[Decay], limit: float, rate_factor: float) -> float:
    """By how much the decay must grow, at that many times the rate, for most lost decays to fail."""
    factors = sorted(
        _MARGIN * limit * (decay.noise + decay.rounding / rate_factor) / decay.due
        for decay in decays
        if decay.due and decay.noise < 1  # a weight of 0 has nothing to decay
    )
    return factors[3 * len(factors) // 4] if factors else 0.0
