"""Reads a script's own clip off the gradients before and after it.

Nothing declares its threshold. But a clip leaves every large gradient at one norm, and lets the others pass,
which a wrong factor does not.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from runners.declared.phases import step_phase
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, conclude
from runners.judge.training.other_clips import describe_norm, differing_factors, multiple, norm_of
from runners.judge.training.steps import CLIP_TOLERANCE, LOCAL_NORM, Step
from runners.observe import spill
from runners.recipe import NO_CLIP
from runners.result import CheckResult, Status

_NORM_TYPES = (2.0, math.inf, 1.0)
_FP32_TOLERANCE = 2e-5
_COARSE, _MOST_ROUNDING = 1e-3, 8e-3  # the second is that of a norm and a factor in bf16
_GUARD = 1e-5  # a clip may add up to this to the norm that it divides by


@dataclass(frozen=True)
class HandClip:
    description: str = ""  # of a clip that is right
    fault: str | None = None
    obstacle: str | None = None
    is_idle: bool = False  # it ran, and changed no gradient
    may_be_a_factor: bool = False  # on the gradient, and no clip at all

    @property
    def findings(self) -> list[Finding]:
        return [broken("", self.fault)] if self.fault else []


@dataclass(frozen=True)
class _Change:
    """Of one gradient in one step."""

    norms: Mapping[float, float]  # before, by their type
    factor: float | None  # None: it is no multiple of what it was
    bound: float | None  # None: it is no clamp of what it was. Infinite if it is unchanged
    tolerance: float

    @classmethod
    def of(cls, before: Tensor, after: Tensor, dtype: torch.dtype) -> "_Change":
        norms = {norm_type: norm_of([before], norm_type) for norm_type in _NORM_TYPES}
        tolerance = _FP32_TOLERANCE + 2 * abs(before.norm().item() / (norms[2] or math.nan) - 1)
        if after.equal(before):
            return cls(norms, 1.0, math.inf, tolerance if norms[2] else 0.0)
        if dtype != torch.float32 and after.to(dtype).float().equal(after):
            tolerance = CLIP_TOLERANCE
        bound = norm_of([after], math.inf)
        is_clamp = bound and before.clamp(-bound, bound).equal(after)
        return cls(norms, multiple(before, after, tolerance), bound if is_clamp else None, tolerance)


Changes = Sequence[Mapping[str, _Change]]  # of each step


def read_hand_clip(evidence: Evidence) -> HandClip:
    records = [rank for step in evidence.steps for rank in step.ranks]
    if not any(record.is_clipped_by_hand for record in records):
        has_other_clip = any(record.clip < NO_CLIP or record.other_clips for record in records)
        if not has_other_clip and any(record.follows_late_clip for record in records):
            return HandClip(
                fault="the script's own clip comes after the optimizer's step, so it has no effect"
            )
        return HandClip(is_idle=any(record.has_idle_hand_clip for record in records))
    if any(record.is_scaled_twice for record in records):
        obstacle = "two factors on one gradient, so that a clip may hide one"
        return HandClip(obstacle=obstacle, may_be_a_factor=True)
    changes, ranks_fault, masters = [], None, evidence.initial_masters()
    for phase in map(step_phase, range(len(evidence.steps))):
        step = Step(evidence, evidence.trace, phase, masters)
        if not all(map(spill.is_finite, step.gradients.values())):
            return HandClip()  # the gradient's own comparison fails
        dtype = evidence.source.dtype
        own = {
            name: _Change.of(gradient, step.received(name), dtype)
            for name, gradient in step.gradients.items()
        }
        changes.append({name: change for name, change in own.items() if change.norms[2]})
        tolerance = max((change.tolerance for change in own.values()), default=0.0)
        if not ranks_fault and (factors := differing_factors(step, tolerance)):
            both = " and ".join(f"{factor:.4g} on rank {rank}" for rank, factor in factors.items())
            ranks_fault = f"the script's own clip multiplies the gradient of {phase} by {both}, {LOCAL_NORM}"
    every = [change for of_step in changes for change in of_step.values()]
    if all(change.bound for change in every):
        return _by_value(changes)
    if ranks_fault:
        return HandClip(fault=ranks_fault)
    if any(change.factor is None for change in every):
        return HandClip(
            obstacle="the script's own change to the gradients, which is no clip by norm or by value"
        )
    parts = [_by_norm(changes, names, len(evidence.trace.ranks)) for names in _parts(changes)]
    wrong = next((part for part in parts if not part.description), None)
    if wrong and any(rank.has_outsiders for rank in evidence.steps[0].ranks):
        return HandClip(obstacle="the script's own clip, whose norm may have another model's gradients in it")
    if wrong and len(parts) > 1:
        return HandClip(
            obstacle="the script's own factors on parts of the gradient, which keep to no threshold"
        )
    if len(parts) > 1:
        return HandClip(f"in {len(parts)} parts, the first {parts[0].description}")
    return parts[0] if parts else HandClip()


def unless_a_factor(result: CheckResult, evidence: Evidence) -> CheckResult:
    """For a check of the gradient from before the script's own clip, which must then have been one."""
    if result.status is not Status.PASS or not (clip := read_hand_clip(evidence)).may_be_a_factor:
        return result
    if clip.fault:
        return conclude(result.check, clip.findings)
    return CheckResult(
        check=result.check, status=Status.UNJUDGED, reason=f"the truth cannot follow {clip.obstacle}"
    )


def _by_value(changes: Changes) -> HandClip:
    clamped = [
        (name, change.bound) for own in changes for name, change in own.items() if change.bound != math.inf
    ]
    if not clamped:
        return HandClip()
    bounds = {bound for _, bound in clamped if bound}
    if not math.isclose(min(bounds), max(bounds), rel_tol=_FP32_TOLERANCE):
        return HandClip(obstacle="the script's own clip by value, whose bound varies")
    for number, own in enumerate(changes):
        for name in (name for name, _ in clamped if name in own and own[name].bound == math.inf):
            if own[name].norms[math.inf] > max(bounds):
                return HandClip(
                    fault=f"the script's own clip by value never ran on {name} in {step_phase(number)}"
                )
    return HandClip(f"by value at {max(bounds):.4g}")


def _parts(changes: Changes) -> list[list[str]]:
    """The parameters that share their factor in every step, but for those that are never clipped."""

    def are_alike(one: str, other: str) -> bool:
        pairs = [(own[one], own[other]) for own in changes if one in own and other in own]
        return all(
            math.isclose(left.factor or 0, right.factor or 0, rel_tol=max(left.tolerance, right.tolerance))
            for left, right in pairs
        )

    parts: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys(name for own in changes for name in own):
        parts[next((first for first in parts if are_alike(first, name)), name)].append(name)
    return [
        names
        for names in parts.values()
        if any(own[name].factor != 1 for own in changes for name in names if name in own)
    ]


@dataclass(frozen=True)
class _Scaling:
    """Of one part in one step."""

    factor: float
    norm: float  # before
    tolerance: float

    @classmethod
    def of(cls, changes: Sequence[_Change], norm_type: float) -> "_Scaling":
        norm = norm_of(
            [torch.tensor([change.norms[norm_type] for change in changes], dtype=torch.float64)], norm_type
        )
        largest = max(changes, key=lambda change: change.norms[2])
        return cls(largest.factor or 0.0, norm, max(change.tolerance for change in changes) + _GUARD / norm)

    @property
    def left(self) -> float:
        return self.factor * self.norm


def _by_norm(changes: Changes, names: Sequence[str], num_ranks: int) -> HandClip:
    members = [[own[name] for name in names if name in own] for own in changes]
    by_type = {kind: [_Scaling.of(own, kind) for own in members if own] for kind in _NORM_TYPES}
    factors = [scaling.factor for scaling in by_type[2]]
    tolerance = max(scaling.tolerance for scaling in by_type[2])
    is_constant = math.isclose(min(factors), max(factors), rel_tol=tolerance / 20)
    thresholds = {kind: _threshold(scalings) for kind, scalings in by_type.items()}
    for kind, threshold in thresholds.items():
        if threshold and _is_round(threshold, max(scaling.tolerance for scaling in by_type[kind])):
            if len(factors) > 1 and is_constant:
                obstacle = f"the script's factor of {factors[0]:.4g} in every step, which may be no clip"
                return HandClip(obstacle=obstacle, may_be_a_factor=True)
            return HandClip(f"by {describe_norm(kind)} at {threshold:.3g}")
    own_code = "the script's own code multiplies the gradients by"
    if len(factors) > 1 and is_constant:
        return HandClip(
            fault=f"{own_code} {factors[0]:.4g} in every step, which no clip does", may_be_a_factor=True
        )
    for count in (count for count in range(2, num_ranks + 1) if not num_ranks % count):
        for power, mistake in (
            (0.5, f"counts each gradient {count} times"),
            (-0.5, f"is a mean over {count} ranks"),
        ):
            if thresholds[2] and _is_round(meant := thresholds[2] * count**power, tolerance):
                what = f"the script's own clip leaves a norm of {thresholds[2]:.4g}, not {meant:.3g}"
                return HandClip(fault=f"{what}: the norm that it takes {mistake}")
    for kind, threshold in thresholds.items():
        if threshold and sum(factor != 1 for factor in factors) > 1:
            return HandClip(f"by {describe_norm(kind)} at {threshold:.4g}")
    listed = ", ".join(f"{factor:.4g}" for factor in factors)
    if any(thresholds.values()):
        obstacle = f"the script's factor on the gradients, {listed}: only more steps= would show a clip"
        return HandClip(obstacle=obstacle, may_be_a_factor=True)
    norms = ", ".join(f"{scaling.left:.5g}" for scaling in by_type[2])
    fault = f"{own_code} {listed}, which leaves them the norms {norms}. That is a clip at no one threshold"
    if max(factors) > 1:
        fault = f"{own_code} {listed}, and a clip never makes them larger"
    return HandClip(fault=fault, may_be_a_factor=True)


def _threshold(scalings: Sequence[_Scaling]) -> float | None:
    """The norm that each clipped gradient is left with, and that no other exceeds, if there is one."""
    threshold = max(scaling.left for scaling in scalings if scaling.factor != 1)
    for scaling in scalings:
        is_at_it = math.isclose(scaling.left, threshold, rel_tol=scaling.tolerance)
        is_right = (is_at_it and scaling.factor <= 1) or (scaling.factor == 1 and scaling.norm < threshold)
        if not is_right:
            return None
    return threshold


def _is_round(value: float, tolerance: float) -> bool:
    """Whether it is a number that one would type. At a coarse tolerance, most are near one of two digits."""
    nearest = float(f"{value:.{1 if tolerance > _COARSE else 2}g}"), 2.0 ** round(math.log2(value))
    return any(math.isclose(value, number, rel_tol=min(tolerance, _MOST_ROUNDING)) for number in nearest)
