"""Compares a cell's tensors with the truth, and expresses each error as a multiple of the floor."""

import math

import torch
from torch import Tensor

from runners.cell import Cell, Tolerance
from runners.judge.assemble import Malformed, RankPieces, assemble, require_coverage
from runners.judge.compare.split import too_many_copies
from runners.judge.findings import Finding, broken, failures
from runners.judge.floors import distances
from runners.judge.floors.distances import LEAST_LOSS_FLOOR, LEAST_SIZE, Errors, at_least
from runners.judge.reference.tensors import Reference, floor_key
from runners.models.batch import Batch
from runners.observe.pieces import Kind
from runners.result import Series


class Comparer:
    """Makes the comparisons of one check. `series` collects the data that a report can plot."""

    def __init__(
        self, cell: Cell, reference: Reference, tolerance: Tolerance | None, batch: Batch | None = None
    ) -> None:
        self.cell = cell
        self.reference = reference
        self.tolerance = tolerance
        self.batch = batch  # serves only to name a factor
        self.limits = cell.limits
        self.parameters = cell.model.traits.parameters
        self.least_floor = distances.LEAST_IN_EPS * torch.finfo(getattr(torch, cell.dtype.torch_name)).eps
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
        """Compare activations, logits or losses, as [tokens, width]. `max_copies` ranks may share a token."""
        truth, floor = self.reference.tensor(*key), self.reference.floors[floor_key(*key)]
        try:
            assembly = assemble(pieces, truth.shape, truth)
            require_coverage(assembly.copies, rows)
        except Malformed as problem:
            return [broken(where, problem)]
        values = assembly.values
        if rows is not None:
            values, truth = values[rows], truth[rows]
        is_loss = key[1] is Kind.TOKEN_LOSS
        errors = (distances.absolute_errors if is_loss else distances.activation_errors)(values, truth)
        least = LEAST_LOSS_FLOOR if is_loss else self.least_floor
        rms_floor, worst_floor = at_least(floor.rms, least), at_least(floor.worst, least)
        findings = self.within_tolerance(where, values, truth) or [
            self.measured(where, "all positions", errors, errors.rms, rms_floor, "rms", not is_loss),
            self.measured(where, "the worst position", errors, errors.worst, worst_floor, "position"),
        ]
        # Where the whole already fails, a single column would only distract from that.
        if not (is_loss or self.tolerance or failures(findings)):
            for subject, error, own_floor, peak in (
                (f"column {errors.worst_index}", errors.column, floor.column, floor.peak),
                ("the worst single value", errors.element, floor.element, floor.peak_element),
            ):
                bounded = at_least(own_floor, least * max(peak, LEAST_SIZE))
                findings.append(self.measured(where, subject, errors, error, bounded, "position"))
        findings += too_many_copies(where, int(assembly.copies.max()), max_copies)
        self.note_suspect(where, findings, values, truth)
        if key[1] is Kind.LAYER:
            self.plot("error by layer", where, errors.rms, rms_floor)
        elif key[1] is Kind.LOGITS:
            ranges = torch.arange(len(truth)).tensor_split(len(errors.by_position))
            starts = tuple(str(int(positions[0])) for positions in ranges)
            series = Series(labels=starts, values=errors.by_position, reference=floor.by_position)
            self.series["error by position"] = series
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
        expected = truth.item()
        difference = abs(value - expected)
        self.plot(name, phase.removeprefix("step"), value, expected)
        floor = self.reference.floors[floor_key(phase, kind)].rms
        if kind is Kind.LOSS:
            floor = at_least(floor, LEAST_LOSS_FLOOR)
            # transformers' usual loss is computed in fp32. A model's own may stay in the cell's dtype.
            is_models_own = self.cell.model.traits.behaviour.loss_call not in ("sum", None)
            if is_models_own and self.cell.dtype.num_bytes < 4:
                floor = at_least(floor, self.least_floor * expected)
            error, rule = difference, "rms"
        else:
            floor = at_least(floor, self.least_floor)
            error, rule = max(difference - self._norm_at_stake(phase), 0.0) / expected, "norm"
        what = f"the {name} of {phase} is {value:.7g}, not {expected:.7g}"
        return self.within_tolerance("", values, truth) or [
            Finding("", what, error, floor, getattr(self.limits, rule), difference, difference, rule=rule)
        ]

    def _norm_at_stake(self, phase: str) -> float:
        """How far the values that lie on a kink can move the norm of a correct gradient."""
        norm = self.reference.tensor(phase, Kind.GRAD_NORM).item()
        total = 0.0
        for effect in self.reference.kink_effects(phase):
            crossed = (self.reference.tensor(phase, Kind.GRAD, name) + effect[name] for name in effect)
            total += abs(math.hypot(*(gradient.norm().item() for gradient in crossed)) - norm)
        return total

    def measured(
        self,
        where: str,
        subject: str,
        errors: Errors,
        error: float,
        floor: float,
        rule: str,
        is_relative: bool = False,
    ) -> Finding:
        what = aside = f"{subject}: {error / floor:.3g} times the floor"
        if not math.isfinite(errors.max_abs):
            what = f"NaN or infinity in {subject}"
        limit = getattr(self.limits, rule)
        figures = error, floor, limit, errors.max_abs, errors.mean_abs
        return Finding(where, what, *figures, is_relative, rule, subject, aside=aside)

    def within_tolerance(self, where: str, values: Tensor, truth: Tensor) -> list[Finding]:
        """The one finding of a check that has a fixed tolerance. Empty if it goes by the floor."""
        if not self.tolerance:
            return []
        difference = (values - truth).abs()
        allowed = (self.tolerance.atol + self.tolerance.rtol * truth.abs()).expand_as(difference)
        allowed = allowed.clamp(min=1e-300)
        worst = (difference / allowed).argmax()
        error, bound = difference.flatten()[worst].item(), allowed.flatten()[worst].item()
        what = f"outside atol={self.tolerance.atol:g}, rtol={self.tolerance.rtol:g}"
        return [Finding(where, what, error, bound, 1.0, difference.max().item(), difference.mean().item())]

    def note_suspect(self, where: str, findings: list[Finding], values: Tensor, truth: Tensor) -> None:
        if not self.suspects and failures(findings):
            self.suspects[where] = values, truth

    def plot(self, title: str, label: str, value: float, reference: float) -> None:
        old = self.series.get(title, Series(labels=(), values=(), reference=()))
        self.series[title] = Series(
            labels=(*old.labels, label), values=(*old.values, value), reference=(*old.reference, reference)
        )
