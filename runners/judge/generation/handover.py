"""The job that writes what a trainer hands to its sampler, as a Hugging Face checkpoint."""

from collections.abc import Iterator

from torch import Tensor

from runners.cell import Cell
from runners.declared.phases import EXPORTED_AGAIN, TRAINED
from runners.jobs.specs import HandoverJob
from runners.judge.assemble import Malformed, whole
from runners.judge.findings import Finding, broken
from runners.models.checkpoint.pretrained import save_checkpoint
from runners.models.checkpoint.source import Source, open_source
from runners.observe import spill
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.trace.reader import Trace


def run(job: HandoverJob) -> None:
    """It writes nothing if the export is not the trained model. The judge then says why."""
    source = open_source(job.cell, job.weights)
    weights, findings = trained_weights(job.cell, source, Trace(job.trace))
    if not findings:
        save_checkpoint(job.cell.model, weights, job.handover)


def trained_weights(cell: Cell, source: Source, trace: Trace) -> tuple[dict[str, Tensor], list[Finding]]:
    """The trainer's weights, and what is wrong with them or with its `export`."""
    trained = trace.open(TRAINED)
    weights = {name: source.read(name) for name in source.buffers}
    for name in [*source.shapes, *(name for name in source.buffers if name in trained.names(Kind.WEIGHT))]:
        try:
            assembly = whole(trained.pieces(Kind.WEIGHT, name), source.tensors[name])
        except Malformed as problem:
            return {}, [broken(name, f"after training, {problem}")]
        if conflict := assembly.conflict:
            return {}, [broken(name, "after training, ranks {} and {} differ".format(*conflict.ranks))]
        weights[name] = spill.keep(assembly.values, source.dtype_of(name))
    if not cell.backend.export:
        return weights, []
    return weights, list(_export_faults(trace.open(EXPORTED_AGAIN), weights, source))


def _export_faults(exported: Recording, weights: dict[str, Tensor], source: Source) -> Iterator[Finding]:
    for name, trained in weights.items():
        try:
            values = whole(exported.pieces(Kind.WEIGHT, name), trained.shape, trained).values
        except Malformed as problem:
            yield broken(name, f"in the export, {problem}, as when a shard is not gathered")
            continue
        if not values.to(trained.dtype).equal(trained):
            is_stale = values.to(trained.dtype).equal(source.read(name))
            what = "the weight from before training" if is_stale else "another weight"
            yield broken(name, f"the export returns {what}")
