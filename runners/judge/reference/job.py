"""The job that computes the truth and measures the floor beside it, up to the first gradient."""

from runners.declared.phases import phase_file
from runners.jobs.outputs import BATCH, SUMMARY, ReferenceSummary
from runners.jobs.specs import ReferenceJob
from runners.judge.reference.comparison import Comparison
from runners.judge.reference.tensors import FLOORS, Floors
from runners.launch.gpu.cuda import require_cuda
from runners.launch.gpu.tf32 import uses_tf32
from runners.models.batch import Batch
from runners.models.checkpoint.source import open_source
from runners.models.inputs.job import make_batch
from runners.models.inputs.long_row import LONG_ROW_FILE, make_long_row


def run(job: ReferenceJob) -> None:
    spec = job.spec
    long_row = make_long_row(spec) if spec.runs_forward else None
    if long_row:
        long_row.write(job.folder / LONG_ROW_FILE)
    write_reference(job, make_batch(spec.input, spec.model, spec.seed), long_row)


def write_reference(job: ReferenceJob, batch: Batch, long_row: Batch | None = None) -> None:
    if job.device == "cuda":
        require_cuda()
    batch.write(job.folder / BATCH)
    source = open_source(job.spec, job.weights)
    source.require_equal_ties()
    comparison = Comparison(job.spec, source, job.device, batch)
    reference = comparison.run(long_row=long_row)
    sinks = comparison.sinks
    # The floor's gradients may be on the disk that the truth is now saved to.
    del comparison
    reference.rounded_gradients = {}
    for phase, sink in sinks.items():
        sink.save(phase_file(job.folder, phase, 0))
    Floors(errors=reference.floors).write(job.folder / FLOORS)
    ReferenceSummary(clip=reference.clip, tf32=uses_tf32(job.device)).write(job.folder / SUMMARY)
