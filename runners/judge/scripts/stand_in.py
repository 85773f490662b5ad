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
from runners.judge.reference.losses.recorded_gradient import RecordedGradient
from runners.judge.reference.model import ReferenceModel
from runners.judge.reference.models.truths import truth_of
from runners.judge.scripts.script_steps import STATIC_SCALES
from runners.models.checkpoint.source import open_source
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.observe.sink import Sink
from runners.recipe import RECORDED
from runners.trace.reader import Trace, TracedStep

_ROUNDING = 1e-2  # of a factor that is read off 16-bit gradients


def truth_for(job: ReplayJob) -> ReferenceModel:
    return truth_of(ReferenceSpec.of(job.cell), open_source(job.cell, job.weights), job.device).in_fp64()


def with_recorded_gradients(job: ReplayJob, trace: Trace) -> Cell:
    """The cell, with an objective that is the script's own gradient at its logits.

    The ranks' gradients are summed or averaged, and the script may then multiply them by a factor. Where that
    was not seen, it may be any usual count. The first gradient shows which.
    """
    cell, folder = job.cell, job.folder / "recorded"
    gradients = [
        RecordedGradient.of(trace.open(step.first.phase), step.batch.num_tokens) for step in trace.steps
    ]
    scale = _scale_of_first_gradient(job, trace, gradients[0])

    first = _factors(cell, trace.steps[0])
    name = min(first, key=lambda name: abs(math.log(scale / first[name])))
    for step, gradient in zip(trace.steps, gradients, strict=True):
        gradient.times(_factors(cell, step).get(name, 1.0)).write(folder, step.first.phase)
    return cell.but(objective=cell.objective.but(function=RECORDED, recorded_in=folder))


def _factors(cell: Cell, step: TracedStep) -> dict[str, float]:
    """Those that may lie between the sum of the ranks' recorded gradients and the step's."""
    usual, seen, layout = usual_factors(cell, step.batch), step.first.rescaled, cell.layout
    counts = (1.0, *usual.values(), *(1 / scale for scale in STATIC_SCALES))
    if seen and any(math.isclose(seen, count, rel_tol=_ROUNDING) for count in counts):
        return {"sum": seen, "mean": seen / layout.dp, "mean over cp too": seen / (layout.dp * layout.cp)}
    return {"sum": 1.0, **usual}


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
