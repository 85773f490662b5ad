"""Compares one tensor of every parameter, such as its gradient, and names a plain multiple as such."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from runners.judge.assemble import Malformed
from runners.judge.compare.activations import Comparer
from runners.judge.compare.factors import name_factor
from runners.judge.compare.pooled_scales import Scale, ScalePool, best_explanation, pools
from runners.judge.findings import Finding, broken, failures
from runners.judge.floors.distances import Errors, parameter_errors
from runners.judge.floors.kinks import across_kinks
from runners.judge.floors.parameter_floors import ParameterFloor, ParameterFloors, gradient_sizes
from runners.observe.pieces import Kind

_PLOTTED_PARAMETERS = 10


@dataclass(frozen=True)
class _Measured:
    errors: Errors
    floor: float
    scale: float  # the factor by which the truth best fits the cell's values
    is_multiple: bool  # whether the values are `scale` times the truth, within the limit


class ParameterComparer:
    """Collects the comparisons of one kind of tensor. `noun` names it in reasons, as "gradient" does."""

    def __init__(self, comparer: Comparer, noun: str) -> None:
        self._comparer = comparer
        self.noun = noun
        self._findings: list[Finding] = []
        self._measured: dict[str, _Measured] = {}
        self._scales: dict[str, Scale] = {}

    def add(self, name: str, values: Tensor, truth: Tensor, size: float, floor: ParameterFloor) -> None:
        """Compare one parameter's tensor with the truth. The error is taken relative to the norm `size`."""
        findings = self._comparer.within_tolerance(name, values, truth)
        if not findings:
            errors = parameter_errors(values, truth, size)
            floor = floor.for_run(errors)
            self._fit_scale(name, errors, truth.norm().item() / size, floor)
            findings = self._judge(name, errors, floor)
        self._comparer.note_suspect(name, findings, values, truth)
        self._findings += findings

    def add_problem(self, name: str, problem: object) -> None:
        self._findings.append(broken(name, f"its {self.noun}: {problem}"))

    def findings(self) -> list[Finding]:
        candidates = pools(self._comparer.parameters, self._scales)
        findings = list(self._findings)
        # Where a parameter is wrong as a whole, a pool that holds it would only repeat that.
        if all(finding.rule in ("scale", "position") for finding in failures(findings)):
            findings += map(self._judge_pool, candidates)
        pool = best_explanation(candidates, self._scales)
        if pool and self._explains_every_failure(pool):
            what = self._describe(1 + pool.scale.excess, len(pool.members))
            reasons = dict.fromkeys(pool.members, f"{what}, pooled over {pool.name}")
        else:
            reasons = self._plain_multiples()
        return [
            replace(finding, what=reasons[finding.where])
            if finding.excess > 1 and finding.rule and finding.where in reasons
            else finding
            for finding in findings
        ]

    def plot_worst(self) -> None:
        """Plot the parameters with the highest ratios, in place of an earlier such plot of this check."""
        self._comparer.series.pop("worst parameters", None)
        ranked = sorted(self._measured.items(), key=lambda item: -item[1].errors.rms / item[1].floor)
        for name, measured in ranked[:_PLOTTED_PARAMETERS]:
            self._comparer.plot("worst parameters", name, measured.errors.rms, measured.floor)

    def _fit_scale(self, name: str, errors: Errors, share: float, floor: ParameterFloor) -> None:
        """Note the multiple of the truth that fits best. `share` is the truth's norm, over `size`."""
        scale = 1 + errors.scale_error / max(share, 1e-300)
        # Subtracting squares loses half of fp64's digits, so `across` is only accurate to about 1e-7 of the
        # error. The second term of `allowed` keeps that rounding from hiding an exact multiple.
        allowed = max(abs(scale) * floor.overall * self._comparer.limits.parameter, 1e-7 * errors.rms)
        is_multiple = math.isfinite(errors.rms) and errors.across <= allowed
        self._measured[name] = _Measured(errors, floor.overall, scale, is_multiple)
        # A truth that is smaller than its own noise, as a key bias's is, has no scale to pool.
        if floor.scale and floor.scale < share and math.isfinite(errors.scale_error):
            self._scales[name] = Scale(errors.scale_error / share, floor.scale / share)

    def _judge(self, name: str, errors: Errors, floor: ParameterFloor) -> list[Finding]:
        measure = self._comparer.measured
        its = f"its {self.noun}"
        overall = measure(name, its, errors, errors.rms, floor.overall, "parameter", True)
        # If the overall error already fails, the other findings would only repeat it. The scale's floor is
        # also less specific to this parameter, so it could point the report at the wrong one.
        if overall.excess > 1:
            return [overall]
        findings = [overall]
        if floor.scale:
            subject = f"the scale of {its}"
            findings.append(measure(name, subject, errors, abs(errors.scale_error), floor.scale, "scale"))
        if floor.row:
            row = f"row {errors.worst_index} of {its}"
            findings.append(measure(name, row, errors, errors.worst, floor.row, "position"))
        return findings

    def _judge_pool(self, pool: ScalePool) -> Finding:
        subject = f"the scale of the {self.noun} over {pool.name}"
        floor = max(pool.scale.floor, self._comparer.least_floor)
        furthest = max(pool.members, key=lambda name: pool.members[name].ratio)
        errors = self._measured[furthest].errors
        return self._comparer.measured(furthest, subject, errors, abs(pool.scale.excess), floor, "scale")

    def _explains_every_failure(self, pool: ScalePool) -> bool:
        return (
            self._failed_names() <= pool.members.keys()
            and pool.is_uniform(self._comparer.limits.scale)
            and all(self._measured[name].is_multiple for name in pool.members)
        )

    def _failed_names(self) -> set[str]:
        return {finding.where for finding in failures(self._findings) if finding.rule != "position"}

    def _plain_multiples(self) -> dict[str, str]:
        """The reason for each failed parameter that is a multiple of the truth."""
        failed = self._failed_names() & self._measured.keys()
        scales = {name: self._measured[name].scale for name in failed if self._measured[name].is_multiple}
        reasons = {}
        for name, scale in scales.items():
            tolerance = 0.1 * min(abs(1 - scale), abs(scale))
            num_alike = sum(abs(other - scale) <= tolerance for other in scales.values())
            reasons[name] = self._describe(scale, num_alike)
        return reasons

    def _describe(self, scale: float, num_alike: int) -> str:
        comparer = self._comparer
        num_trained = len(comparer.parameters.trained)
        among = f"in {num_alike} of {num_trained} parameters"
        if comparer.batch and num_alike > 0.9 * num_trained:
            factor = name_factor(scale, comparer.cell, comparer.batch, 0.03)
            among = f"which is {factor}, {among}" if factor else among
        digits = 3 if abs(1 - scale) > 0.01 else 7
        return f"the {self.noun} is {scale:.{digits}g} × expected, {among}"


def compare_gradients(
    comparer: Comparer,
    phase: str,
    read: Callable[[str, Tensor], Tensor],
    noun: str = "gradient",
    expected: Callable[[str], Tensor] | None = None,
) -> list[Finding]:
    """Compare the gradients that `read(name, truth)` assembles with the truth's, or with `expected(name)`."""
    reference = comparer.reference
    gradients = ParameterComparer(comparer, noun)
    names = reference.truth[phase].names(Kind.GRAD)
    norms = {name: reference.tensor(phase, Kind.GRAD, name).norm().item() for name in names}
    sizes = gradient_sizes(comparer.parameters, norms)
    floors = ParameterFloors(comparer.parameters, reference.gradient_floors(phase), comparer.least_floor)
    expected = expected or partial(reference.tensor, phase, Kind.GRAD)
    expected = across_kinks(expected, read, reference.kink_effects(phase))
    for name in names:
        try:
            truth = expected(name)
            gradients.add(name, read(name, truth), truth, sizes[name], floors[name])
        except Malformed as problem:
            gradients.add_problem(name, problem)
    gradients.plot_worst()
    return gradients.findings()
