"""Decides which loss the truth follows for a script: a known one, or the gradient that was recorded of it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from runners.cell import Cell
from runners.declared.phases import EVERY_STEP, FIRST_STEP
from runners.formulas import Dpo, Formula, Grpo
from runners.jobs.specs import ReplayJob
from runners.judge.assemble import assemble
from runners.judge.compare.factors import usual_factors
from runners.judge.reference.losses.recorded_gradient import RecordedGradient
from runners.judge.scripts import regularisers
from runners.judge.scripts.declared_loss import follows, has_no_advantage, known_mistake
from runners.judge.scripts.script_steps import results_where
from runners.judge.scripts.stand_in import truth_for, with_recorded_gradients
from runners.models.batch import Batch
from runners.models.training.token_weights import loss_weights, other_means
from runners.notes import not_witnessed
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.recipe import RECORDED
from runners.result import CheckResult, Status
from runners.trace.loss_record import FP32_SUM, LossRecord, loss_tolerance
from runners.trace.reader import Trace


def describe_unknown(why: str) -> str:
    return (
        f"matrix does not recognise the script's loss: {why}. If it is meant, give the backend file "
        "`objective: recorded`, or a function as its `objective`"
    )


@dataclass(frozen=True)
class ScriptLoss:
    cell: Cell  # with the objective that the truth follows
    results: Sequence[CheckResult] = ()  # of the checks that this loss leaves unjudged
    unknown: str | None = None  # why matrix cannot say whether it is right
    notes: Sequence[str] = ()

    def leaving_unjudged(self, reason: str) -> "ScriptLoss":
        results = results_where(self.cell, lambda spec: spec.judges_training, Status.UNJUDGED, reason)
        return replace(self, results=results)


def read_loss(job: ReplayJob, trace: Trace) -> ScriptLoss:
    cell, records = job.cell, [rank for step in trace.steps for rank in step.ranks]
    temperature = next((one.declared.temperature for one in records if one.declared.temperature != 1), 1.0)
    cell = _with_balancing(cell.but(objective=cell.objective.but(temperature=temperature)), trace)
    if not cell.num_steps:
        return ScriptLoss(cell)
    if any(record.declared.has_fewer_tokens for record in records):
        return ScriptLoss(cell).leaving_unjudged(
            "the truth cannot follow log-probabilities over the tokens that top_p or top_k left"
        )
    job = job.but(cell=cell)
    loss = _identify(job, trace, records)
    if not (loss.unknown or cell.objective.function == RECORDED):
        return loss
    if obstacle := _why_no_stand_in(loss, records):
        loss = replace(loss, unknown=None).leaving_unjudged(obstacle)
        if not cell.without([result.check for result in loss.results]).num_steps:
            return loss
    return replace(loss, cell=with_recorded_gradients(job, trace))


def _identify(job: ReplayJob, trace: Trace, records: Sequence[LossRecord]) -> ScriptLoss:
    cell, name = job.cell, job.cell.backend.name
    if cell.objective.function == RECORDED:
        notes = [not_witnessed(name, "its loss, because `objective: recorded` takes its word for that")]
        if trace.open(FIRST_STEP).pieces(Kind.TOKEN_LOSS):
            return ScriptLoss(cell, notes=notes)
        reason = "the script's loss is fused and gives no token's loss, and its sum is taken on trust"
        results = results_where(cell, lambda spec: spec.name == "loss", Status.UNSUPPORTED, reason)
        return ScriptLoss(cell, results, notes=notes)
    if cell.objective.function:
        return ScriptLoss(cell)
    if uncovered := next(filter(None, (record.declared.uncovered for record in records)), None):
        return ScriptLoss(cell, unknown=f"it has no formula for {uncovered}")
    formulas = {record.declared.formula for record in records}
    if len(formulas) > 1:
        return ScriptLoss(cell, unknown="the trainer's settings change from step to step")
    if formula := formulas.pop():
        return _with_formula(job, trace, formula)
    objective = regularisers.recognise(cell, trace)
    if not (objective and objective.is_regularised):
        return ScriptLoss(cell, unknown=why_unknown(cell, trace))
    note = f"The loss of {name} was recognised as {regularisers.describe(objective)}."
    return ScriptLoss(cell.but(objective=objective.but(is_models_own=False)), notes=[note])


def _with_formula(job: ReplayJob, trace: Trace, formula: Formula) -> ScriptLoss:
    """A subclass may have a loss of its own, so the settings count only if the gradient bears them out."""
    cell = job.cell.but(objective=job.cell.objective.but(formula=formula, is_models_own=False))
    note = f"The loss of {cell.backend.name} was recognised as {formula}."
    if isinstance(formula, Grpo):
        note += " Its advantages, and the old policy's and the sampler's log-probabilities, are its own."
    loss = ScriptLoss(cell, notes=[note])
    truth = truth_for(job.but(cell=cell)) if isinstance(formula, Dpo) else None
    for number, step in enumerate(trace.steps, 1):
        if has_no_advantage(step):
            reason = (
                f"every advantage of step {number} is 0, so the policy's loss has no gradient. Give the "
                "script a reward that varies among this model's completions"
            )
            if number == 1:
                return loss.leaving_unjudged(reason)
            return replace(
                loss,
                results=results_where(cell, lambda spec: EVERY_STEP in spec.records, Status.UNJUDGED, reason),
            )
        recording, initial = trace.open(step.first.phase), truth.initial_losses(step.batch) if truth else None
        is_whole = all(rank.has_whole_gradient for rank in step.ranks)
        if not all(rank.is_finite for rank in step.ranks) or known_mistake(cell, step, recording):
            break
        if not (is_whole and follows(cell, formula, step, recording, initial)):
            why = f"in step {number} it is not {formula}, which the trainer's settings declare"
            why += ", or its reference is not the model that it started from" if truth else ""
            return ScriptLoss(job.cell, unknown=why)
    return loss


def _why_no_stand_in(loss: ScriptLoss, records: Sequence[LossRecord]) -> str | None:
    """Why the gradient that was recorded of the loss is not all of it."""
    if any(record.reaches_padding for record in records):
        return "the script's loss has a term at positions of padding, which the truth leaves out. Mask them"
    if all(record.has_whole_gradient for record in records):
        return None
    if loss.unknown:
        return describe_unknown(loss.unknown)
    return (
        "some of the gradient of the script's loss goes past the logits, to a layer within the model or to a "
        "sharded weight, so `objective: recorded` cannot stand in for it"
    )


def _with_balancing(cell: Cell, trace: Trace) -> Cell:
    coefficient = max(rank.balancing_coefficient for rank in trace.steps[0].ranks)
    if not coefficient or cell.backend.balancing_loss == "none" or not cell.model.traits.routers:
        return cell
    definition = cell.backend.balancing_loss or "pooled"
    return cell.but(
        objective=cell.objective.but(balancing_loss=definition, balancing_coefficient=coefficient)
    )


def why_unknown(cell: Cell, trace: Trace) -> str | None:
    """None for a mean cross entropy, and for the usual mistakes in one, which the checks name."""
    for step in trace.steps:
        ranks, recording = step.ranks, trace.open(step.first.phase)
        shapes = {rank.loss_shape for rank in ranks}
        if "unseen" in shapes or not all(rank.is_finite for rank in ranks):
            return None
        if _has_value_of_a_mean(cell, step.batch, recording):
            continue
        if "other" in shapes:
            return "it has other terms than the tokens' cross entropies"
        # A balancing loss, or labels on padding, blur the weights that are read off.
        is_clear = not any(rank.labels_padding or rank.balancing_coefficient for rank in ranks)
        if is_clear and not _has_weights_of_a_mean(cell, step.batch, recording):
            return "it gives the tokens' cross entropies unequal weights"
    return None


def _means(cell: Cell, batch: Batch) -> list[Tensor]:
    over_tokens = cell.but(objective=cell.objective.but(loss_mean="tokens"))
    return [loss_weights(over_tokens, batch), *(mean.weights for mean in other_means(over_tokens, batch))]


def _has_value_of_a_mean(cell: Cell, batch: Batch, recording: Recording) -> bool:
    """Then a gradient of another shape is a wrong backward pass, and no other loss."""
    losses = assemble(recording.pieces(Kind.TOKEN_LOSS), (batch.num_tokens, 1)).values[:, 0]
    value = statistics.fmean(piece.tensor.item() for _, piece in recording.pieces(Kind.LOSS))
    return any(
        math.isclose(value, factor * (losses @ weights).item(), rel_tol=FP32_SUM)
        for weights in _means(cell, batch)
        for factor in (1.0, *usual_factors(cell, batch).values())
    )


def _has_weights_of_a_mean(cell: Cell, batch: Batch, recording: Recording) -> bool:
    gradient = RecordedGradient.of(recording, batch.num_tokens)
    own, tolerance = gradient.weights * gradient.sizes, loss_tolerance(getattr(torch, cell.dtype.torch_name))
    for weights in _means(cell, batch):
        usual = weights * gradient.sizes
        if (own - usual * (own @ usual) / (usual @ usual)).norm() <= tolerance * own.norm():
            return True
    return False
