"""Judges the loss of a head for multi-token prediction, which the step's reported loss leaves out."""

import math

from runners.declared.phases import FIRST_STEP
from runners.judge.assemble import assemble
from runners.judge.compare.activations import Comparer
from runners.judge.compare.factors import name_factor
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, failures
from runners.models.training.prediction_head import head_blocks
from runners.models.training.token_weights import predicted_ahead, prediction_weights
from runners.observe.pieces import Kind
from runners.trace.loss_record import FP32_SUM


def compare_prediction_losses(evidence: Evidence, comparer: Comparer) -> list[Finding]:
    """For each of the head's blocks, its token losses and then the sum that the engine made of them."""
    recording, findings = evidence.ranks(FIRST_STEP), []
    for depth, block in enumerate(head_blocks(evidence.traits), 1):
        key, pieces = (FIRST_STEP, Kind.TOKEN_LOSS, block), recording.pieces(Kind.TOKEN_LOSS, block)
        rows = predicted_ahead(evidence.batch, depth)
        if rows.any():
            by_token = comparer.by_token(block, key, pieces, evidence.cell.layout.tp, rows)
            findings += by_token if failures(by_token) else [*by_token, *_wrong_sum(evidence, block, depth)]
    return findings


def _wrong_sum(evidence: Evidence, block: str, depth: int) -> list[Finding]:
    """The cell's own token losses have all of the dtype's noise, so a wrong divisor shows in 16 bits too."""
    cell, batch, recording = evidence.cell, evidence.batch, evidence.ranks(FIRST_STEP)
    own = assemble(recording.pieces(Kind.TOKEN_LOSS, block), (batch.num_tokens, 1)).values[:, 0]
    due = (own @ prediction_weights(cell, batch, depth)).item()
    values = [piece.tensor.item() for _, piece in recording.pieces(Kind.LOSS, block)]
    if not values:
        return [broken(block, "no rank reported the prediction head's loss")]
    wrong = [value for value in values if not math.isclose(value, due, rel_tol=10 * FP32_SUM)]
    if not wrong:
        return []
    what = f"the prediction head's loss is {wrong[0]:.7g}, but its own token losses give {due:.7g}"
    scale = wrong[0] / due if due else 0.0
    if scale > 0 and (factor := name_factor(scale, cell, batch, 1e-4)):
        what += f"; that is {scale:.3g} × expected, which is {factor}"
    elif scale > 0 and cell.objective.loss_mean == "tokens":
        what += f", as if divided by {batch.num_labels / scale:.5g} and not by the {batch.num_labels} labels"
    elif scale > 0:
        what += f", as if divided by {1 / scale:.3g} times its count of labels"
    return [broken(block, what)]
