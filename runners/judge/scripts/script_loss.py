"""Decides whether a script's loss is a mean cross entropy. If not, its recorded gradient stands in for it."""

import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from runners.cell import Cell
from runners.declared.phases import FIRST_STEP
from runners.jobs.reference import ReferenceSpec
from runners.jobs.specs import ReplayJob
from runners.judge.assemble import Malformed, assemble, whole
from runners.judge.compare.factors import usual_factors
from runners.judge.reference.comparison import truth_of
from runners.judge.reference.recorded_gradient import RecordedGradient
from runners.judge.scripts import regularisers
from runners.judge.scripts.script_steps import results_where
from runners.models.batch import Batch
from runners.models.checkpoint.source import open_source
from runners.models.training.token_weights import loss_weights, other_means
from runners.notes import not_witnessed
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.observe.sink import Sink
from runners.recipe import RECORDED
from runners.result import CheckResult, Status
from runners.trace.loss_record import FP32_SUM, loss_tolerance
from runners.trace.reader import Trace

HOW_TO_DECLARE = (
    "If it is meant, give the backend file `objective: recorded`, or a function as its `objective`"
)


@dataclass(frozen=True)
class ScriptLoss:
    cell: Cell  # with the objective that the truth follows
    results: Sequence[CheckResult] = ()  # of the checks that this loss leaves unjudged
    unknown: str | None = None  # why matrix cannot say whether it is right
    notes: Sequence[str] = ()


def read_loss(job: ReplayJob, trace: Trace) -> ScriptLoss:
    cell, notes = job.cell, []
    unknown = None
    if cell.num_steps and not cell.objective.function:
        objective = regularisers.recognise(cell, trace)
        if objective and objective.is_regularised:
            cell = cell.but(objective=objective.but(is_models_own=False))
            notes.append(
                f"The loss of {cell.backend.name} was recognised as {regularisers.describe(objective)}."
            )
        else:
            unknown = why_unknown(cell, trace)
    if cell.objective.function == RECORDED:
        why = "its loss, because `objective: recorded` takes its word for that"
        notes.append(not_witnessed(cell.backend.name, why))
    cell = _with_balancing(cell, trace)
    if not cell.num_steps or not (unknown or cell.objective.function == RECORDED):
        return ScriptLoss(cell, notes=notes)
    ranks = [rank for step in trace.steps for rank in step.ranks]
    if any(rank.reaches_padding for rank in ranks):
        reason = "the script's loss has a term at positions of padding, which the truth leaves out. Mask them"
        results = results_where(cell, lambda spec: spec.judges_training, Status.UNJUDGED, reason)
        return ScriptLoss(cell, results, notes=notes)
    if not all(rank.has_whole_gradient for rank in ranks):
        reason = (
            "the script's loss is no mean cross entropy, and some of its gradient goes past the logits, "
            "so `objective: recorded` cannot stand in for it. Give the file a function as its `objective`"
        )
        results = results_where(cell, lambda spec: spec.judges_training, Status.UNJUDGED, reason)
        if not cell.without([result.check for result in results]).num_steps:
            return ScriptLoss(cell, results, unknown, notes)
        return ScriptLoss(with_recorded_gradients(job.but(cell=cell), trace), results, unknown, notes)
    return ScriptLoss(with_recorded_gradients(job.but(cell=cell), trace), (), unknown, notes)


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


def with_recorded_gradients(job: ReplayJob, trace: Trace) -> Cell:
    """The cell, with an objective that is the script's own gradient at its logits.

    The ranks' gradients are summed or averaged, and the script may then multiply them by a factor. Where that
    was not seen, it may be any usual count. The first gradient shows which.
    """
    cell, folder = job.cell, job.folder / "recorded"
    first, rescaled = trace.batch, trace.steps[0].first.rescaled
    gradients = [
        RecordedGradient.of(trace.open(step.first.phase), step.batch.num_tokens) for step in trace.steps
    ]
    scale = _scale_of_first_gradient(job, trace, gradients[0])

    def factors(batch: Batch) -> dict[str, float]:
        if rescaled:
            return {"sum": rescaled, "mean": rescaled / cell.layout.dp}
        return {"sum": 1.0, **usual_factors(cell, batch)}

    name = min(factors(first), key=lambda name: abs(math.log(scale / factors(first)[name])))
    for step, gradient in zip(trace.steps, gradients, strict=True):
        gradient.times(factors(step.batch).get(name, 1.0)).write(folder, step.first.phase)
    return cell.but(objective=cell.objective.but(function=RECORDED, recorded_in=folder))


def _scale_of_first_gradient(job: ReplayJob, trace: Trace, gradient: RecordedGradient) -> float:
    truth = truth_of(ReferenceSpec.of(job.cell), open_source(job.cell, job.weights), job.device).in_fp64()
    truth.recorded = gradient
    truth.backward(trace.batch, Sink({Kind.ROUTING}), {})
    return gradient_scale(trace.open(FIRST_STEP), truth.gradients)


def gradient_scale(recording: Recording, truth: Mapping[str, Tensor]) -> float:
    """The median ratio of the norms of the recorded gradients to these."""
    ratios = []
    for name, expected in truth.items():
        with suppress(Malformed):
            if size := expected.norm().item():
                own = whole(recording.pieces(Kind.GRAD, name), expected.shape).values
                ratios.append(own.norm().item() / size)
    scale = statistics.median(ratios or [1.0])
    return scale if 0 < scale < math.inf else 1.0
