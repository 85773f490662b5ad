"""Records how a script holds its model, and the weights that it has before its first step."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from torch import Tensor

from runners.backends.rank.weight_diffs import mismatches
from runners.backends.script.adapter import TrainedModel
from runners.backends.script.hosting.host import Host
from runners.backends.script.steps.stepping import Stepper
from runners.cell import Cell
from runners.declared import phases
from runners.errors import UsageError
from runners.jobs.specs import ScriptJob
from runners.models.checkpoint.source import Source, open_source
from runners.models.training.trainable import with_parameters
from runners.observe.pieces import Kind, Piece
from runners.observe.sink import Sink
from runners.parameters import Role
from runners.trace.writer import TraceWriter


def record_start(
    host: Host, trace: TraceWriter, model: TrainedModel, stepper: Stepper, autocasts: bool
) -> None:
    job = host.job
    planned, held = job.cell, model.describe(stepper, autocasts)
    if host.starts_from_scratch:
        described = planned.model.traits.parameters
        held = held.but(drawn=tuple(dict.fromkeys((*held.drawn, *described.shapes, *described.buffers))))
    given = planned.model.traits.parameters.with_role(Role.ADAPTER)
    if given and set(given) != held.adapter_shapes.keys():
        raise UsageError(
            "The script does not train the adapter that it gets as {model}. Name its base model."
        )
    trace.update(model=held)
    cell = held.applied_to(planned)
    cell = cell.but(model=cell.model.but(adapter=planned.model.adapter))
    unchecked = {*held.drawn, *(() if planned.model.adapter else held.adapter_shapes)}
    # What the script drew itself is in no checkpoint, and the same may go for another stage's weights.
    elsewhere = cell.model.traits.parameters.shapes.keys() - model.parameters.keys()
    source = open_source(cell, job.weights, without={*held.drawn, *elsewhere})
    sink = Sink(())
    sink.pieces += mismatches(model.weights(stepper), source, unchecked)
    resized = [name for name in held.changed_shapes if name in planned.model.traits.parameters]
    if resized and not model.parameters.keys() <= set(held.drawn):
        old_rows = _old_rows((piece for piece in model.weights(stepper) if piece.name in resized), planned)
        largest: dict[str, Tensor] = {}
        for _, piece in mismatches(old_rows, _as_given(job, cell)):  # a rank may hold several runs of rows
            own = piece.tensor.max()
            largest[piece.name] = own.maximum(largest.get(piece.name, own))
        sink.pieces = [
            (
                kind,
                replace(piece, tensor=largest[piece.name].expand(piece.tensor.shape))
                if piece.name in largest
                else piece,
            )
            for kind, piece in sink.pieces
        ]
    trace.save_phase(phases.INITIAL, sink)
    kept = {*held.drawn, *held.adapter_shapes}
    weights = (piece for piece in model.weights(stepper) if piece.name in kept)
    masters = model.masters(stepper) if phases.EVERY_STEP in planned.recorded or held.drawn else ()
    trace.save_pieces(phases.UNTRAINED, {Kind.WEIGHT: weights, Kind.MASTER: masters})


def _old_rows(pieces: Iterable[Piece], planned: Cell) -> Iterator[Piece]:
    """The part of a resized embedding or head that the checkpoint has."""
    for piece in pieces:
        rows = slice(max(0, planned.model.traits.parameters[piece.name].shape[0] - piece.start[0]))
        yield replace(piece, tensor=piece.tensor[rows], held=None if piece.held is None else piece.held[rows])


def _as_given(job: ScriptJob, cell: Cell) -> Source:
    """The checkpoint in its own shapes, and in the dtypes that the script holds."""
    held, given = cell.model.traits.parameters, job.cell.model.traits.parameters.parameters
    parameters = {name: held[name].but(shape=given[name].shape) for name in given if name in held}
    return open_source(with_parameters(job.cell, parameters), job.weights)
