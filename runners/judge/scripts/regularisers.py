"""Recognises label smoothing and a z-loss in a script's loss, by fitting the one number of each.

Both are linear in the gradient at the logits, so least squares estimates them. In 16 bits a small z-loss is
lost in that gradient's rounding, and only the loss's value shows it. The roundest numbers that explain the
gradient and the value of every step are taken.
"""

import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from runners.cell import Cell
from runners.judge.assemble import assemble
from runners.judge.compare.factors import usual_factors
from runners.judge.scripts.script_steps import STATIC_SCALES
from runners.models.batch import Batch
from runners.models.training.token_weights import loss_weights, other_means, z_mask, z_weights
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.recipe import Objective, ZPositions
from runners.trace.loss_record import FP32_SUM, LossTerms, loss_tolerance
from runners.trace.reader import Trace, TracedStep

# Beyond these, it is likelier that two terms were swapped, or that a z-loss was summed and not averaged.
_MOST_SMOOTHING, _MOST_Z_LOSS = 0.5, 0.02
_MOST_DIGITS = 6
_MOST_DIGITS_BY_VALUE = 3  # with more, a z-loss would explain any excess of one step's value


def read_terms(recording: Recording, num_tokens: int) -> LossTerms | None:
    """None for a fused loss, which makes no logits."""
    if not (pieces := recording.pieces(Kind.LOSS_TERMS)):
        return None
    terms = torch.zeros(num_tokens, pieces[0][1].tensor.shape[1], dtype=torch.float64)
    for _, piece in pieces:
        # Under cp a rank has zeros at the positions of the others.
        is_reached = LossTerms.unpacked(piece.tensor).gradient.any(-1)
        assert piece.tokens is not None
        is_taken = is_reached | ~terms[piece.tokens].any(-1)
        terms[piece.tokens[is_taken]] = piece.tensor[is_taken].double()
    return LossTerms.unpacked(terms)


def own_value(cell: Cell, batch: Batch, recording: Recording, weights: Tensor) -> float:
    """The cell's objective at the cell's own logits, with these factors on the tokens."""
    losses = assemble(recording.pieces(Kind.TOKEN_LOSS), (batch.num_tokens, 1)).values[:, 0]
    terms = read_terms(recording, batch.num_tokens) if cell.objective.is_regularised else None
    if not terms:
        return (losses @ weights).item()
    parts = _values(losses, terms, weights, z_weights(cell, batch, weights))
    return (parts @ _factors(cell.objective)).item()


def _values(losses: Tensor, terms: LossTerms, weights: Tensor, of_z: Tensor) -> Tensor:
    """The cross entropy, and what one unit of smoothing and one of z-loss add to it."""
    smoothing = terms.logsumexp - terms.mean_logit - losses
    return torch.stack([losses @ weights, smoothing @ weights, terms.logsumexp.square() @ of_z])


def _factors(objective: Objective) -> Tensor:
    return torch.tensor([1.0, objective.label_smoothing, objective.z_loss], dtype=torch.float64)


@dataclass(frozen=True)
class _Mean:
    """A step's loss under one way to average it. The last dimension is that of `_factors`."""

    gradients: Tensor  # [3 × tokens, 3]
    values: Tensor  # [3]


class _Step:
    def __init__(self, cell: Cell, step: TracedStep, recording: Recording, terms: LossTerms) -> None:
        batch = step.batch
        self._gradient = terms.gradient.flatten()
        self._value = statistics.fmean(piece.tensor.item() for _, piece in recording.pieces(Kind.LOSS))
        self._has_other_term = any(rank.balancing_coefficient for rank in step.ranks)
        self._roundings = {rank.rounding for rank in step.ranks}
        self._tolerance = loss_tolerance(getattr(torch, cell.dtype.torch_name))
        self._num_shares = cell.layout.dp * cell.layout.cp  # whose losses the value is the mean of
        self._usual = [1.0, *usual_factors(cell, batch).values(), *STATIC_SCALES]
        losses = assemble(recording.pieces(Kind.TOKEN_LOSS), (batch.num_tokens, 1)).values[:, 0]
        share = 1 / cell.model.traits.vocab_size
        one_hot, uniform = torch.tensor([[1, 0, 0], [share, 1 - share, 0]], dtype=torch.float64)
        self._means = []
        for weights, of_z in _all_means(cell, batch):
            gradients = (
                weights[:, None] * (terms.softmax - one_hot),
                weights[:, None] * (one_hot - uniform),
                (2 * of_z * terms.logsumexp)[:, None] * terms.softmax,
            )
            values = _values(losses, terms, weights, of_z)
            self._means.append(_Mean(torch.stack(gradients, -1).flatten(0, 1), values))
        least, self._fit = min(map(self._least_squares, self._means), key=lambda pair: pair[0])
        self._most_misfit = self._tolerance * self._gradient.norm().item()
        if cell.dtype.num_bytes < 4 and "all" not in self._roundings:
            # Else a loss that is 1% too large could pass for one with a z-loss.
            self._most_misfit = min(self._most_misfit, 3 * least + self._most_misfit / 8)

    def _least_squares(self, mean: _Mean) -> tuple[float, Tensor]:
        fit = torch.linalg.pinv(mean.gradients, rtol=1e-9) @ self._gradient
        return (mean.gradients @ fit - self._gradient).norm().item(), fit

    def estimate(self) -> tuple[float, float]:
        """The smoothing and the z-loss, from the gradient alone."""
        scale, smoothing, z_loss = self._fit
        return (smoothing / scale).item(), (z_loss / scale).item()

    def z_losses_by_value(self, objective: Objective) -> Iterator[float]:
        """Those that would make up the rest of the value, beside this objective's smoothing."""
        factors = _factors(objective.but(z_loss=0.0))
        if "all" in self._roundings or self._has_other_term:
            return
        for mean in self._means:
            for scale in self._near_usual(self._scale(mean.gradients @ factors)):
                yield ((self._value / scale - mean.values @ factors) / mean.values[2]).item()

    def is_explained_by(self, objective: Objective, precision: float) -> bool:
        """Under any mean and any factor, since the checks name those. `precision` is that of an fp32 sum."""
        factors = _factors(objective)
        for mean in self._means:
            gradient = mean.gradients @ factors
            scale = self._scale(gradient)
            if not (self._gradient - scale * gradient).norm() <= self._most_misfit:
                continue
            if self._has_other_term or self._has_value(mean.values * factors, scale, precision):
                return True
        return False

    def _has_value(self, parts: Tensor, scale: float, precision: float) -> bool:
        value, usual = parts.sum().item(), self._near_usual(scale)
        if not usual or "all" in self._roundings:
            return math.isclose(self._value, value * scale / self._num_shares, rel_tol=self._tolerance)
        slack = precision * value
        if "some terms" in self._roundings:
            slack += self._tolerance * parts[1:].abs().sum().item()
        return any(abs(self._value / factor - value) <= slack for factor in usual)

    def _scale(self, gradient: Tensor) -> float:
        return (self._gradient @ gradient / (gradient @ gradient)).item()

    def _near_usual(self, scale: float) -> list[float]:
        """The exact factors on the value that this rounded one on the gradient may stand for."""
        share = scale / self._num_shares
        return [factor for factor in self._usual if math.isclose(share, factor, rel_tol=self._tolerance)]


def _all_means(cell: Cell, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
    """The factors of the cross entropies and of a z-loss, under the right mean and the usual wrong ones."""
    by_tokens, by_microbatches = (
        cell.but(objective=cell.objective.but(loss_mean=mean)) for mean in ("tokens", "microbatches")
    )
    weights = loss_weights(by_tokens, batch)
    yield weights, z_weights(by_tokens, batch, weights)
    for mean in other_means(by_tokens, batch):
        yield mean.weights, z_weights(by_microbatches, batch, mean.weights)


def recognise(cell: Cell, trace: Trace) -> Objective | None:
    """The cell's objective with the smoothing and the z-loss that fit. Both may be 0."""
    if any(rank.reaches_padding or not rank.is_finite for step in trace.steps for rank in step.ranks):
        return None
    tolerance, read = loss_tolerance(getattr(torch, cell.dtype.torch_name)), []
    for step in trace.steps:
        recording = trace.open(step.first.phase)
        terms = read_terms(recording, step.batch.num_tokens)
        if not terms or not terms.misfit <= tolerance or not terms.gradient.any():
            return None
        read.append((step, recording, terms))
    for positions in get_args(ZPositions):
        if all(_reaches_just(positions, step.batch, terms) for step, _, terms in read):
            cell = cell.but(objective=cell.objective.but(z_positions=positions))
            return _roundest(cell.objective, [_Step(cell, *parts) for parts in read])
    return None


def _reaches_just(positions: ZPositions, batch: Batch, terms: LossTerms) -> bool:
    return z_mask(positions, batch).equal(terms.gradient.any(-1) | batch.labelled)


def _roundest(plain: Objective, steps: list[_Step]) -> Objective | None:
    smoothing, z_loss = steps[0].estimate()
    num_digits: dict[Objective, int] = {}
    for digits, rounded in _roundings(smoothing, _MOST_DIGITS):
        if rounded > _MOST_SMOOTHING:
            continue
        smoothed = plain.but(label_smoothing=rounded)
        by_value = (_roundings(z, _MOST_DIGITS_BY_VALUE) for z in steps[0].z_losses_by_value(smoothed))
        for more, z in itertools.chain(*by_value, _roundings(z_loss, _MOST_DIGITS)):
            candidate = smoothed.but(z_loss=z)
            num_digits[candidate] = min(digits + more, num_digits.get(candidate, digits + more))
    candidates = sorted((one for one in num_digits if one.z_loss <= _MOST_Z_LOSS), key=num_digits.__getitem__)
    # If the plain loss can explain it, it is that. Otherwise a close fit goes before a loose one.
    tries = [(plain, FP32_SUM), *((one, limit) for limit in (FP32_SUM / 6, FP32_SUM) for one in candidates)]
    return next(
        (one for one, limit in tries if all(step.is_explained_by(one, limit) for step in steps)), None
    )


def _roundings(number: float, most: int) -> list[tuple[int, float]]:
    """With ever more significant digits, starting at none."""
    counts = range(1, most + 1) if 0 < number < math.inf else ()
    return [(0, 0.0), *((digits, float(f"{number:.{digits}g}")) for digits in counts)]


def describe(objective: Objective) -> str:
    parts = []
    if objective.label_smoothing:
        parts.append(f"label smoothing of {objective.label_smoothing:g}")
    if objective.z_loss:
        parts.append(f"a z-loss of {objective.z_loss:g} over {objective.z_positions}")
    return f"a cross entropy with {' and '.join(parts)}"
