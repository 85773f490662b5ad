"""Compares a cell's tensors with the truth, and expresses each error as a multiple of the floor."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from runners.cell import Cell, Tolerance
from runners.judge.assemble import Malformed, RankPieces, assemble, require_coverage
from runners.judge.distances import (
    Errors,
    absolute_errors,
    activation_errors,
    at_least,
    parameter_errors,
    parameter_size,
)
from runners.judge.findings import Finding, broken
from runners.judge.parameter_floors import ParameterFloors
from runners.judge.reference import Reference, floor_key
from runners.observe.pieces import Kind
from runners.result import Series

_FP32_EPS = torch.finfo(torch.float32).eps
_PLOTTED_PARAMETERS = 10


@dataclass(frozen=True)
class _ParameterError:
    errors: Errors
    floor: float
    scale: float  # the factor by which the truth best fits the cell's values
    is_multiple: bool  # whether the values are `scale` times the truth, within the limit


class Comparer:
    """Makes the comparisons of one check. `series` collects the data that a report can plot."""

    def __init__(self, cell: Cell, reference: Reference, tolerance: Tolerance | None) -> None:
        self.limits, self.reference, self.tolerance = cell.limits, reference, tolerance
        self._parameters = cell.model.traits.parameters
        self.least_floor = torch.finfo(getattr(torch, cell.dtype.torch_name)).eps / 4
        self.series: dict[str, Series] = {}
        self.suspects: dict[str, tuple[Tensor, Tensor]] = {}  # the first failing tensor and its truth

    def by_token(
        self,
        where: str,
        key: tuple[str, Kind, str],
        pieces: RankPieces,
        max_copies: int,
        rows: Tensor | None = None,
    ) -> list[Finding]:
        """Compare activations, logits or token losses. At most `max_copies` ranks may compute one token."""
        truth, floor = self.reference.tensor(*key), self.reference.floors[floor_key(*key)]
        try:
            assembly = assemble(pieces, truth.shape, truth)
            require_coverage(assembly.copies, rows)
        except Malformed as problem:
            return [broken(where, problem)]
        values, truth = (assembly.values, truth) if rows is None else (assembly.values[rows], truth[rows])
        is_loss = key[1] is Kind.TOKEN_LOSS
        errors = (absolute_errors if is_loss else activation_errors)(values, truth)
        least = _FP32_EPS if is_loss else self.least_floor
        rms_floor, worst_floor = at_least(floor.typical, least), at_least(floor.worst, least)
        findings = self._within_tolerance(where, values, truth) or [
            self._measured(where, "all positions", errors, errors.typical, rms_floor, "rms", not is_loss),
            self._measured(where, "the worst position", errors, errors.worst, worst_floor, "position"),
        ]
        if (copies := int(assembly.copies.max())) > max_copies:
            findings.append(
                broken(where, f"{copies} ranks compute the same token, where the layout has {max_copies}")
            )
        self._note_suspect(where, findings, values, truth)
        if key[1] is Kind.LAYER:
            self.plot("error by layer", where, errors.typical, max(floor.typical, least))
        elif key[1] is Kind.LOGITS:
            starts = [
                str(part[0].item()) for part in torch.arange(len(truth)).tensor_split(len(errors.by_position))
            ]
            self.series["error by position"] = Series(
                labels=tuple(starts), values=errors.by_position, reference=floor.by_position
            )
        return findings

    def scalar(self, phase: str, kind: Kind, pieces: RankPieces) -> list[Finding]:
        """Compare the batch's loss or gradient norm with the truth's.

        One number's error can be tiny by luck. So the floor of a loss is the RMS error of the token losses,
        and the floor of a norm is the error of the whole gradient.
        """
        name = "loss" if kind is Kind.LOSS else "gradient norm"
        if not pieces:
            return [broken("", f"no rank reported the {name} of {phase}")]
        truth = self.reference.tensor(phase, kind)
        values = torch.cat([piece.tensor for _, piece in pieces])
        value = values[(values - truth).abs().argmax()].item()
        difference, expected = abs(value - truth.item()), truth.item()
        self.plot(name, phase.removeprefix("step"), value, expected)
        if kind is Kind.LOSS:
            floor = at_least(self.reference.floors[floor_key(phase, Kind.TOKEN_LOSS)].typical, _FP32_EPS)
            error, rule = difference, "rms"
        else:
            floor = at_least(self.reference.floors[floor_key(phase, kind)].typical, self.least_floor)
            error, rule = difference / expected, "norm"
        what = f"the {name} of {phase} is {value:.7g}, not {expected:.7g}"
        return self._within_tolerance("", values, truth) or [
            Finding("", what, error, floor, getattr(self.limits, rule), difference, difference, rule=rule)
        ]

    def parameters(
        self,
        phase: str,
        kind: Kind,
        read: Callable[[str, Tensor], Tensor],
        expected: Callable[[str], Tensor] | None = None,
        extra_floors: Mapping[str, float] | None = None,
    ) -> list[Finding]:
        """Compare every parameter's gradient or update with the truth's.

        `read(name, truth)` assembles the cell's tensor. `expected(name)`, if given, replaces the truth.
        """
        names = self.reference.truth[phase].names(kind)
        truth_of = expected or (lambda name: self.reference.tensor(phase, kind, name))
        floors = ParameterFloors(
            self._parameters, self.reference, phase, kind, self.least_floor, extra_floors or {}
        )
        findings: list[Finding] = []
        measured: dict[str, _ParameterError] = {}
        for name in names:
            try:
                truth = truth_of(name)
                values = read(name, truth)
            except Malformed as problem:
                findings.append(broken(name, f"its {_noun(kind)}: {problem}"))
                continue
            if not (found := self._within_tolerance(name, values, truth)):
                size = parameter_size(truth, map(truth_of, self._parameters[name].sized_with))
                measured[name] = self._measure_parameter(values, truth, size, floors.overall(name))
                found = self._parameter_findings(name, _noun(kind), measured[name], floors.scale(name))
            self._note_suspect(name, found, values, truth)
            findings += found
        self._plot_worst(measured)
        return list(_name_multiples(findings, measured, _noun(kind), len(names)))

    def _measure_parameter(self, values: Tensor, truth: Tensor, size: float, floor: float) -> _ParameterError:
        errors = parameter_errors(values, truth, size)
        scale = 1 + errors.bias * size / max(truth.norm().item(), 1e-300)
        remainder = (
            math.sqrt(max(0.0, errors.typical**2 - errors.bias**2))
            if math.isfinite(errors.typical)
            else math.inf
        )
        # Subtracting squares loses half of fp64's digits, so `remainder` is only accurate to about 1e-7 of
        # the error. The second term keeps that rounding from hiding an exact multiple.
        allowed = max(abs(scale) * floor * self.limits.parameter, 1e-7 * errors.typical)
        return _ParameterError(errors, floor, scale, remainder <= allowed)

    def _parameter_findings(
        self, name: str, noun: str, measured: _ParameterError, bias_floor: float
    ) -> list[Finding]:
        errors = measured.errors
        overall = self._measured(
            name, f"its {noun}", errors, errors.typical, measured.floor, "parameter", True
        )
        # If the overall error already fails, a scale finding would only repeat it. The scale's floor is also
        # less specific to this parameter, so it could point the report at the wrong one.
        if overall.excess > 1:
            return [overall]
        subject = f"the scale of its {noun}"
        return [overall, self._measured(name, subject, errors, abs(errors.bias), bias_floor, "scale")]

    def _measured(
        self,
        where: str,
        subject: str,
        errors: Errors,
        error: float,
        floor: float,
        rule: str,
        is_relative: bool = False,
    ) -> Finding:
        what = f"{subject}: {error / floor:.3g} times the floor"
        if not math.isfinite(errors.max_abs):
            what = f"NaN or infinity in {subject}"
        limit = getattr(self.limits, rule)
        return Finding(where, what, error, floor, limit, errors.max_abs, errors.mean_abs, is_relative, rule)

    def _within_tolerance(self, where: str, values: Tensor, truth: Tensor) -> list[Finding]:
        if not self.tolerance:
            return []
        difference = (values - truth).abs()
        allowed = (
            (self.tolerance.atol + self.tolerance.rtol * truth.abs()).expand_as(difference).clamp(min=1e-300)
        )
        worst = (difference / allowed).argmax()
        what = f"outside atol={self.tolerance.atol:g}, rtol={self.tolerance.rtol:g}"
        figures = difference.flatten()[worst].item(), allowed.flatten()[worst].item(), 1.0
        return [Finding(where, what, *figures, difference.max().item(), difference.mean().item())]

    def _note_suspect(self, where: str, findings: list[Finding], values: Tensor, truth: Tensor) -> None:
        if not self.suspects and any(finding.excess > 1 for finding in findings):
            self.suspects[where] = values, truth

    def plot(self, title: str, label: str, value: float, reference: float) -> None:
        old = self.series.get(title, Series(labels=(), values=(), reference=()))
        self.series[title] = Series(
            labels=(*old.labels, label), values=(*old.values, value), reference=(*old.reference, reference)
        )

    def _plot_worst(self, measured: Mapping[str, _ParameterError]) -> None:
        ranked = sorted(measured, key=lambda name: -measured[name].errors.typical / measured[name].floor)
        for name in ranked[:_PLOTTED_PARAMETERS]:
            self.plot("worst parameters", name, measured[name].errors.typical, measured[name].floor)


def _noun(kind: Kind) -> str:
    return "gradient" if kind is Kind.GRAD else "update"


def _name_multiples(
    findings: list[Finding], measured: Mapping[str, _ParameterError], noun: str, total: int
) -> Iterator[Finding]:
    failed = {finding.where for finding in findings if finding.excess > 1}
    multiples = {name: each for name, each in measured.items() if name in failed and each.is_multiple}
    for finding in findings:
        if finding.excess <= 1 or not (this := multiples.get(finding.where)):
            yield finding
            continue
        alike = [
            each.scale
            for each in multiples.values()
            if abs(each.scale - this.scale) <= 0.1 * min(abs(1 - this.scale), abs(this.scale))
        ]
        digits = 3 if abs(1 - this.scale) > 0.01 else 7
        yield replace(
            finding,
            what=f"the {noun} is {this.scale:.{digits}g} × expected, in {len(alike)} of {total} parameters",
        )
