"""Records how a script holds its model, and the weights that it has before its first step."""

from runners.backends.rank.weight_diffs import mismatches
from runners.backends.script.adapter import TrainedModel
from runners.backends.script.steps.stepping import Stepper
from runners.declared import phases
from runners.errors import UsageError
from runners.jobs.specs import ScriptJob
from runners.models.checkpoint.source import open_source
from runners.observe.pieces import Kind
from runners.observe.sink import Sink
from runners.parameters import Role
from runners.trace.writer import TraceWriter


def record_start(
    job: ScriptJob, trace: TraceWriter, model: TrainedModel, stepper: Stepper, autocasts: bool
) -> None:
    planned, held = job.cell, model.describe(stepper, autocasts)
    given = planned.model.traits.parameters.with_role(Role.ADAPTER)
    if given and set(given) != held.adapter_shapes.keys():
        raise UsageError(
            "The script does not train the adapter that it gets as {model}. Name its base model."
        )
    trace.update(model=held)
    cell = held.applied_to(planned)
    cell = cell.but(model=cell.model.but(adapter=planned.model.adapter))
    unchecked = {*held.drawn, *(() if planned.model.adapter else held.adapter_shapes)}
    # What the script drew itself is in no checkpoint.
    source = open_source(cell, job.weights, without=held.drawn)
    sink = Sink(())
    sink.pieces += mismatches(model.weights(stepper), source, unchecked)
    trace.save_phase(phases.INITIAL, sink)
    kept = {*held.drawn, *held.adapter_shapes}
    weights = (piece for piece in model.weights(stepper) if piece.name in kept)
    masters = model.masters(stepper) if phases.EVERY_STEP in planned.recorded or held.drawn else ()
    trace.save_pieces(phases.UNTRAINED, {Kind.WEIGHT: weights, Kind.MASTER: masters})
