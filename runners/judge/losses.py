"""Judges the loss of a whole step."""

import math
from collections.abc import Iterator

import torch

from runners.judge.assemble import Malformed, RankPieces, assemble
from runners.judge.causes import describe_mean
from runners.judge.compare import Comparer
from runners.judge.compare_parameters import compare_gradients
from runners.judge.evidence import Evidence
from runners.judge.factors import name_factor, usual_factors
from runners.judge.findings import Finding, broken, explained, failures
from runners.models.objective import loss_weights, other_means
from runners.observe.pieces import Kind, Piece
from runners.phases import FIRST_STEP, step_phase

_FP32_SUM = 3e-6  # how closely a sum of token losses in fp32 meets the exact one


def compare_loss(evidence: Evidence, comparer: Comparer, number: int) -> list[Finding]:
    phase, batch = step_phase(number), evidence.plan[number].batch
    pieces: RankPieces = evidence.ranks(phase).pieces(Kind.LOSS)
    if batch.is_recorded:
        pieces = _as_trained_on(evidence, comparer, number, pieces)
    findings = comparer.scalar(phase, Kind.LOSS, pieces)
    if not pieces:
        return findings
    value, truth = pieces[0][1].tensor.item(), comparer.reference.tensor(phase, Kind.LOSS).item()
    cause = next(_other_mean(evidence, value), None) if phase == FIRST_STEP else None
    if not failures(findings):
        return [*findings, broken("", f"the loss of {phase} is {value:.7g}: {cause}")] if cause else findings
    if not cause and truth and (factor := name_factor(value / truth, evidence.cell, batch, 0.005)):
        cause = f"that is {value / truth:.3g} × expected, which is {factor}"
    return explained(findings, cause)


def _as_trained_on(evidence: Evidence, comparer: Comparer, number: int, pieces: RankPieces) -> RankPieces:
    """Each rank of a script reports what it ran backward from, and the ranks' gradients are averaged.

    A script may sum them instead, or divide them later. So where its gradient is right, its loss may be off
    by one of the usual factors.
    """
    phase, mean = step_phase(number), sum(piece.tensor.item() for _, piece in pieces) / len(pieces)
    truth = comparer.reference.tensor(phase, Kind.LOSS).item()
    factors = [1.0, *usual_factors(evidence.cell, evidence.plan[number].batch).values()]
    if (nearest := min(factors, key=lambda factor: abs(mean / factor - truth))) != 1:
        aside = Comparer(evidence.cell, comparer.reference, None)
        if not failures(compare_gradients(aside, phase, evidence.gradient_reader(evidence.ranks(phase)))):
            mean /= nearest
    return [(0, Piece("", torch.tensor([mean], dtype=torch.float64)))]


def _other_mean(evidence: Evidence, value: float) -> Iterator[str]:
    """Yield which other mean of the cell's own token losses its loss is, if it is not the declared one.

    The noise of a 16-bit model is in those token losses too, so this tells the means apart in any dtype.
    """
    cell, batch = evidence.cell, evidence.batch
    try:
        own = assemble(evidence.ranks(FIRST_STEP).pieces(Kind.TOKEN_LOSS), (batch.num_tokens, 1))
    except Malformed:
        return
    if not own.copies[batch.labelled].all() or cell.objective.balances:
        return
    losses, factors = own.values[:, 0], [1.0, *usual_factors(cell, batch).values()]
    declared = (losses @ loss_weights(cell, batch)).item()
    if any(math.isclose(value, factor * declared, rel_tol=10 * _FP32_SUM) for factor in factors):
        return
    for mean in other_means(cell, batch):
        other = (losses @ mean.weights).item()
        if any(math.isclose(value, factor * other, rel_tol=_FP32_SUM) for factor in factors):
            yield describe_mean(evidence, batch, mean, value / other, 1e-4)
