"""Lets the gradient that a script's loss gave its model stand in for that loss."""

import math
import statistics
from collections.abc import Mapping
from contextlib import suppress

from torch import Tensor

from runners.cell import Cell
from runners.declared.phases import FIRST_STEP
from runners.jobs.reference import ReferenceSpec
from runners.jobs.specs import ReplayJob
from runners.judge.assemble import Malformed, whole
from runners.judge.compare.factors import usual_factors
from runners.judge.reference.comparison import truth_of
from runners.judge.reference.model import ReferenceModel
from runners.judge.reference.recorded_gradient import RecordedGradient
from runners.models.batch import Batch
from runners.models.checkpoint.source import open_source
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.observe.sink import Sink
from runners.recipe import RECORDED
from runners.trace.reader import Trace


def truth_for(job: ReplayJob) -> ReferenceModel:
    return truth_of(ReferenceSpec.of(job.cell), open_source(job.cell, job.weights), job.device).in_fp64()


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
    truth = truth_for(job)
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
