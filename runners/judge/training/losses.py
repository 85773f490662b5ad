"""Judges the loss of a whole step."""

import math
import statistics
from collections.abc import Iterator

import torch

from runners.declared.phases import FIRST_STEP, step_phase
from runners.judge.assemble import Malformed, RankPieces, assemble
from runners.judge.compare.activations import Comparer
from runners.judge.compare.factors import name_factor, usual_factors
from runners.judge.evidence import Evidence
from runners.judge.explain.causes import describe_mean
from runners.judge.findings import Finding, broken, explained, failures, not_finite
from runners.judge.reference.tensors import floor_key
from runners.judge.scripts.declared_loss import known_mistake
from runners.judge.scripts.regularisers import own_value
from runners.judge.scripts.script_steps import STATIC_SCALES
from runners.judge.scripts.stand_in import gradient_scale
from runners.models.training.token_weights import loss_weights, other_means
from runners.observe.pieces import Kind, Piece
from runners.trace.loss_record import FP32_SUM

_NEAR = 0.25  # the usual factors are 2 or more, and another mean moves a loss by far less


def compare_loss(evidence: Evidence, comparer: Comparer, number: int) -> list[Finding]:
    phase, batch = step_phase(number), evidence.steps[number].batch
    pieces: RankPieces = evidence.ranks(phase).pieces(Kind.LOSS)
    if evidence.cell.objective.recorded_in:
        is_finite = math.isfinite(_mean(pieces))
        return [] if is_finite else [not_finite("", f"the loss of {phase} is not finite")]
    if evidence.trace.chose_its_tokens:
        pieces = _without_later_divisor(evidence, number, pieces)
    findings = comparer.scalar(phase, Kind.LOSS, pieces)
    if not pieces:
        return findings
    value, truth = pieces[0][1].tensor.item(), comparer.reference.tensor(phase, Kind.LOSS).item()
    cause = next(_other_mean(evidence, value), None) if phase == FIRST_STEP else None
    cause = cause or known_mistake(evidence.cell, evidence.steps[number], evidence.ranks(phase))
    if not failures(findings):
        return [*findings, broken("", f"the loss of {phase} is {value:.7g}: {cause}")] if cause else findings
    if not cause and truth and (factor := name_factor(value / truth, evidence.cell, batch, 0.005)):
        cause = f"that is {value / truth:.3g} × expected, which is {factor}"
    return explained(findings, cause)


def is_unseen_and_unexplained(evidence: Evidence) -> bool:
    """Whether a script's first loss is fused, finite and wrong, and no usual mistake accounts for that."""
    cell = evidence.cell
    if not cell.num_steps or cell.objective.is_another_loss:
        return False
    if not any(rank.loss_shape == "unseen" for rank in evidence.steps[0].ranks):
        return False
    comparer = Comparer(evidence.cell, evidence.reference, evidence.cell.tolerances.get("loss"))
    pieces = _without_later_divisor(evidence, 0, evidence.ranks(FIRST_STEP).pieces(Kind.LOSS))
    value, truth = _mean(pieces), evidence.reference.tensor(FIRST_STEP, Kind.LOSS).item()
    if not math.isfinite(value) or not failures(comparer.scalar(FIRST_STEP, Kind.LOSS, pieces)):
        return False
    return not (
        evidence.steps[0].training_doubts or name_factor(value / truth, evidence.cell, evidence.batch, 0.005)
    )


def _without_later_divisor(evidence: Evidence, number: int, pieces: RankPieces) -> RankPieces:
    """The mean of the losses that a script's ranks ran backward from, as DDP averages their gradients.

    A script may call backward on a summed or scaled loss, and divide the gradients later. That divisor is
    estimated in the first step, as (loss / true loss) / (gradient / true gradient), and taken out.
    """
    first, reference = evidence.ranks(FIRST_STEP), evidence.reference
    value, truth = _mean(first.pieces(Kind.LOSS)), reference.tensor(FIRST_STEP, Kind.LOSS).item()
    # A policy's loss is near 0, where the ratio of two right values can be anything.
    noise = evidence.cell.limits.rms * reference.floors[floor_key(FIRST_STEP, Kind.LOSS)].rms
    later = 1.0
    is_trainers = evidence.cell.objective.formula is not None  # it never divides its gradients
    if truth and not is_trainers and abs(value - truth) > max(noise, _NEAR * abs(truth)):
        later = value / truth / gradient_scale(first, reference.gradients(FIRST_STEP))
    factors = _divisors(evidence, 0)
    # A count comes first, where it is as near as a loss scale.
    name = min(factors, key=lambda name: max(abs(later / factors[name] - 1), 0.02))
    divisor = _divisors(evidence, number).get(name, 1.0) if abs(later / factors[name] - 1) < _NEAR else 1.0
    return [(0, Piece("", torch.tensor([_mean(pieces) / divisor], dtype=torch.float64)))]


def _divisors(evidence: Evidence, number: int) -> dict[str, float]:
    scales = {f"a loss scale of {scale:g}": scale for scale in STATIC_SCALES}
    return usual_factors(evidence.cell, evidence.steps[number].batch) | scales


def _mean(pieces: RankPieces) -> float:
    return statistics.fmean(piece.tensor.item() for _, piece in pieces)


def _has_own_token_losses(evidence: Evidence) -> bool:
    """False if the cell's loss has more in it than was recorded of its tokens."""
    batch = evidence.batch
    try:
        own = assemble(evidence.ranks(FIRST_STEP).pieces(Kind.TOKEN_LOSS), (batch.num_tokens, 1))
    except Malformed:
        return False
    return bool(own.copies[batch.labelled].all()) and not evidence.cell.objective.balances


def _other_mean(evidence: Evidence, value: float) -> Iterator[str]:
    """Yield which other mean of the cell's own token losses its loss is, if it is not the declared one.

    The noise of a 16-bit model is in those token losses too, so this tells the means apart in any dtype.
    """
    cell, batch, recording = evidence.cell, evidence.batch, evidence.ranks(FIRST_STEP)
    if not _has_own_token_losses(evidence):
        return
    factors = [1.0, *usual_factors(cell, batch).values()]
    declared = own_value(cell, batch, recording, loss_weights(cell, batch))
    if any(math.isclose(value, factor * declared, rel_tol=10 * FP32_SUM) for factor in factors):
        return
    for mean in other_means(cell, batch):
        other = own_value(cell, batch, recording, mean.weights)
        if any(math.isclose(value, factor * other, rel_tol=FP32_SUM) for factor in factors):
            yield describe_mean(evidence, batch, mean, value / other, 1e-4)
