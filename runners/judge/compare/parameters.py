"""Compares one tensor of every parameter, such as its gradient, and names a plain multiple as such."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from runners.judge.assemble import Malformed
from runners.judge.compare.activations import Comparer
from runners.judge.compare.factors import name_factor
from runners.judge.compare.pooled_scales import Pool, Scale, best_explanation, pools
from runners.judge.findings import Finding, broken, failures
from runners.judge.floors.distances import Errors, parameter_errors
from runners.judge.floors.kinks import across_kinks
from runners.judge.floors.parameter_floors import ParameterFloor, ParameterFloors, gradient_sizes
from runners.observe.pieces import Kind

_PLOTTED_PARAMETERS = 10
_MOST_NOISIER = 2


@dataclass(frozen=True)
class _Measured:
    errors: Errors
    floor: float
    scale: float  # the factor by which the truth best fits the cell's values
    is_multiple: bool  # whether the values are `scale` times the truth, within the limit


class ParameterComparer:
    def __init__(self, comparer: Comparer, noun: str) -> None:
        self._comparer, self.noun = comparer, noun
        self._findings: list[Finding] = []
        self._measured: dict[str, _Measured] = {}
        self._scales: dict[str, Scale] = {}

    def add(self, name: str, values: Tensor, truth: Tensor, size: float, floor: ParameterFloor) -> None:
        """The error is taken relative to `size`."""
        if not (found := self._comparer.within_tolerance(name, values, truth)):
            norm = truth.norm().item()
            errors = parameter_errors(values, truth, size)
            floor = _for_this_run(floor, errors)
            self._measured[name] = self._measure(errors, norm / size, floor.overall)
            self._note_scale(name, errors, norm / size, floor)
            found = self._judge(name, errors, floor)
        self._comparer.note_suspect(name, found, values, truth)
        self._findings += found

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
            return [
                replace(finding, what=f"{what}, pooled over {pool.name}")
                if finding.excess > 1 and finding.rule and finding.where in pool.members
                else finding
                for finding in findings
            ]
        return list(self._name_multiples(findings))

    def plot_worst(self) -> None:
        """Replaces the plot of an earlier comparison in the same check."""
        self._comparer.series.pop("worst parameters", None)
        ranked = sorted(self._measured.items(), key=lambda each: -each[1].errors.rms / each[1].floor)
        for name, measured in ranked[:_PLOTTED_PARAMETERS]:
            self._comparer.plot("worst parameters", name, measured.errors.rms, measured.floor)

    def _measure(self, errors: Errors, share: float, floor: float) -> _Measured:
        """`share` is the truth's norm, over the size that the errors are relative to."""
        scale = 1 + errors.scale_error / max(share, 1e-300)
        # Subtracting squares loses half of fp64's digits, so the remainder is only accurate to about 1e-7 of
        # the error. The second term of `allowed` keeps that rounding from hiding an exact multiple.
        allowed = max(abs(scale) * floor * self._comparer.limits.parameter, 1e-7 * errors.rms)
        return _Measured(errors, floor, scale, math.isfinite(errors.rms) and _remainder(errors) <= allowed)

    def _note_scale(self, name: str, errors: Errors, share: float, floor: ParameterFloor) -> None:
        # A truth that is smaller than its own noise, as a key bias's is, has no scale to measure.
        if floor.scale and floor.scale < share and math.isfinite(errors.scale_error):
            self._scales[name] = Scale(errors.scale_error / share, floor.scale / share)

    def _judge(self, name: str, errors: Errors, floor: ParameterFloor) -> list[Finding]:
        measure, its = self._comparer.measured, f"its {self.noun}"
        overall = measure(name, its, errors, errors.rms, floor.overall, "parameter", True)
        # If the overall error already fails, the other findings would only repeat it. The scale's floor is
        # also less specific to this parameter, so it could point the report at the wrong one.
        if overall.excess > 1:
            return [overall]
        findings = [overall]
        if floor.scale:
            findings.append(
                measure(name, f"the scale of {its}", errors, abs(errors.scale_error), floor.scale, "scale")
            )
        if floor.row:
            row = f"row {errors.worst_index} of {its}"
            findings.append(measure(name, row, errors, errors.worst, floor.row, "position"))
        return findings

    def _judge_pool(self, pool: Pool) -> Finding:
        scale, subject = pool.scale, f"the scale of the {self.noun} over {pool.name}"
        errors, floor = self._measured[pool.furthest].errors, max(scale.floor, self._comparer.least_floor)
        return self._comparer.measured(pool.furthest, subject, errors, abs(scale.excess), floor, "scale")

    def _explains_every_failure(self, pool: Pool) -> bool:
        return (
            self._failed(self._findings) <= pool.members.keys()
            and pool.is_uniform(self._comparer.limits.scale)
            and all(self._measured[name].is_multiple for name in pool.members)
        )

    @staticmethod
    def _failed(findings: list[Finding]) -> set[str]:
        return {finding.where for finding in failures(findings) if finding.rule != "position"}

    def _name_multiples(self, findings: list[Finding]) -> Iterator[Finding]:
        failed = self._failed(self._findings)
        multiples = {
            name: measured
            for name, measured in self._measured.items()
            if name in failed and measured.is_multiple
        }
        for finding in findings:
            this = multiples.get(finding.where)
            if finding.excess <= 1 or not finding.rule or not this:
                yield finding
                continue
            tolerance = 0.1 * min(abs(1 - this.scale), abs(this.scale))
            num_alike = sum(abs(other.scale - this.scale) <= tolerance for other in multiples.values())
            yield replace(finding, what=self._describe(this.scale, num_alike))

    def _describe(self, scale: float, num_alike: int) -> str:
        cell, batch, count = self._comparer.cell, self._comparer.batch, len(self._comparer.parameters.trained)
        digits = 3 if abs(1 - scale) > 0.01 else 7
        among = f"in {num_alike} of {count} parameters"
        if batch and num_alike > 0.9 * count and (factor := name_factor(scale, cell, batch, 0.03)):
            among = f"which is {factor}, {among}"
        return f"the {self.noun} is {scale:.{digits}g} × expected, {among}"


def _remainder(errors: Errors) -> float:
    """The part of the error that does not lie along the truth."""
    return math.sqrt(max(0.0, (errors.rms - errors.scale_error) * (errors.rms + errors.scale_error)))


def _for_this_run(floor: ParameterFloor, errors: Errors) -> ParameterFloor:
    """A run that is noisier than the floor's has more noise along the truth too. A wrong factor adds none."""
    if not floor.scale or not _remainder(errors) > floor.overall:
        return floor
    return replace(floor, scale=floor.scale * min(_remainder(errors) / floor.overall, _MOST_NOISIER))


def compare_gradients(
    comparer: Comparer,
    phase: str,
    read: Callable[[str, Tensor], Tensor],
    noun: str = "gradient",
    expected: Callable[[str], Tensor] | None = None,
) -> list[Finding]:
    """`read(name, truth)` assembles the cell's gradient. `expected(name)`, if given, replaces the truth."""
    reference, each = comparer.reference, ParameterComparer(comparer, noun)
    names = reference.truth[phase].names(Kind.GRAD)
    norms = {name: reference.tensor(phase, Kind.GRAD, name).norm().item() for name in names}
    sizes = gradient_sizes(comparer.parameters, norms)
    floors = ParameterFloors(comparer.parameters, reference.gradient_floors(phase), comparer.least_floor)
    expected = expected or partial(reference.tensor, phase, Kind.GRAD)
    expected = across_kinks(expected, read, reference.kink_effects(phase))
    for name in names:
        try:
            truth = expected(name)
            each.add(name, read(name, truth), truth, sizes[name], floors[name])
        except Malformed as problem:
            each.add_problem(name, problem)
    each.plot_worst()
    return each.findings()
