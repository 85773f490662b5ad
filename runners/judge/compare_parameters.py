"""Compares one tensor of every parameter, such as its gradient, and names a plain multiple as such."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from runners.judge.assemble import Malformed
from runners.judge.compare import Comparer
from runners.judge.distances import Errors, parameter_errors
from runners.judge.factors import name_factor
from runners.judge.findings import Finding, broken
from runners.judge.kinks import across_kinks
from runners.judge.parameter_floors import ParameterFloor, ParameterFloors, gradient_sizes
from runners.observe.pieces import Kind

_PLOTTED_PARAMETERS = 10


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

    def add(self, name: str, values: Tensor, truth: Tensor, size: float, floor: ParameterFloor) -> None:
        """The error is taken relative to `size`."""
        if not (found := self._comparer.within_tolerance(name, values, truth)):
            self._measured[name] = self._measure(values, truth, size, floor.overall)
            found = self._judge(name, self._measured[name].errors, floor)
        self._comparer.note_suspect(name, found, values, truth)
        self._findings += found

    def add_problem(self, name: str, problem: object) -> None:
        self._findings.append(broken(name, f"its {self.noun}: {problem}"))

    def findings(self) -> list[Finding]:
        return list(self._name_multiples())

    def plot_worst(self) -> None:
        """Replaces the plot of an earlier comparison in the same check."""
        self._comparer.series.pop("worst parameters", None)
        ranked = sorted(self._measured.items(), key=lambda each: -each[1].errors.typical / each[1].floor)
        for name, measured in ranked[:_PLOTTED_PARAMETERS]:
            self._comparer.plot("worst parameters", name, measured.errors.typical, measured.floor)

    def _measure(self, values: Tensor, truth: Tensor, size: float, floor: float) -> _Measured:
        errors = parameter_errors(values, truth, size)
        scale = 1 + errors.bias * size / max(truth.norm().item(), 1e-300)
        # Subtracting squares loses half of fp64's digits, so `remainder` is only accurate to about 1e-7 of
        # the error. The second term of `allowed` keeps that rounding from hiding an exact multiple.
        remainder = math.sqrt(max(0.0, (errors.typical - errors.bias) * (errors.typical + errors.bias)))
        allowed = max(abs(scale) * floor * self._comparer.limits.parameter, 1e-7 * errors.typical)
        return _Measured(errors, floor, scale, math.isfinite(errors.typical) and remainder <= allowed)

    def _judge(self, name: str, errors: Errors, floor: ParameterFloor) -> list[Finding]:
        measure, its = self._comparer.measured, f"its {self.noun}"
        overall = measure(name, its, errors, errors.typical, floor.overall, "parameter", True)
        # If the overall error already fails, the other findings would only repeat it. The scale's floor is
        # also less specific to this parameter, so it could point the report at the wrong one.
        if overall.excess > 1:
            return [overall]
        findings = [overall]
        if floor.scale:
            findings.append(
                measure(name, f"the scale of {its}", errors, abs(errors.bias), floor.scale, "scale")
            )
        if floor.row:
            row = f"row {errors.worst_index} of {its}"
            findings.append(measure(name, row, errors, errors.worst, floor.row, "position"))
        return findings

    def _name_multiples(self) -> Iterator[Finding]:
        failed = {each.where for each in self._findings if each.excess > 1 and each.rule != "position"}
        multiples = {
            name: each for name, each in self._measured.items() if name in failed and each.is_multiple
        }
        for finding in self._findings:
            if finding.excess <= 1 or not finding.rule or not (this := multiples.get(finding.where)):
                yield finding
                continue
            tolerance = 0.1 * min(abs(1 - this.scale), abs(this.scale))
            num_alike = sum(abs(each.scale - this.scale) <= tolerance for each in multiples.values())
            digits = 3 if abs(1 - this.scale) > 0.01 else 7
            cell, batch, count = (
                self._comparer.cell,
                self._comparer.batch,
                len(self._comparer.parameters.trained),
            )
            among = f"in {num_alike} of {count} parameters"
            if batch and num_alike > 0.9 * count and (factor := name_factor(this.scale, cell, batch, 0.03)):
                among = f"which is {factor}, {among}"
            yield replace(finding, what=f"the {self.noun} is {this.scale:.{digits}g} × expected, {among}")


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
