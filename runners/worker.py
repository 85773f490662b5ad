"""The entry point of every job: `python -m runners.worker spec.json`."""

import faulthandler
import functools
import importlib
import os
import shlex
import shutil
import signal
import sys
import tempfile
import traceback
from operator import or_
from pathlib import Path
from typing import Annotated, Any

from pydantic import Discriminator, TypeAdapter

from runners.confinement import journal, process
from runners.confinement.jobs import confine_job, is_confined
from runners.errors import UsageError
from runners.jobs import specs
from runners.jobs.outputs import Crash, crash_file, done_file
from runners.jobs.specs import RankJob, ScriptJob
from runners.launch.environment import hide_packages, job_environment
from runners.launch.gpu.triton import forbid_kernels
from runners.privacy.published.specs import whole_spec
from runners.provenance import watch
from runners.provenance.reads import until_crash

# The module whose `run` takes each kind of spec.
_MODULES: dict[type[specs.BaseJob], str] = {
    specs.DescribeJob: "runners.models.describe.job",
    specs.InputJob: "runners.models.inputs.job",
    specs.AdapterJob: "runners.models.hf.adapters",
    specs.InspectJob: "runners.backends.rank.inspect_class",
    specs.CudaJob: "runners.launch.gpu.cuda",
    specs.MiniatureJob: "runners.models.miniature.weights",
    specs.RestateJob: "runners.models.checkpoint.copy",
    specs.SilenceJob: "runners.models.checkpoint.silence",
    specs.ReferenceJob: "runners.judge.reference.job",
    specs.RankJob: "runners.backends.rank.job",
    specs.HandoverJob: "runners.judge.generation.handover",
    specs.ScriptJob: "runners.backends.script.rank",
    specs.ReplayJob: "runners.judge.scripts.replay",
    specs.JudgeJob: "runners.judge.verdicts",
}
_ANY_SPEC: Any = Annotated[functools.reduce(or_, _MODULES), Discriminator("kind")]
_JOB: TypeAdapter[specs.BaseJob] = TypeAdapter(_ANY_SPEC)


def main(spec: Path) -> int:
    faulthandler.enable()
    # On a timeout the launcher sends SIGUSR1 before it kills the job, so that the log holds the stacks.
    faulthandler.register(signal.SIGUSR1)
    job, rank = _JOB.validate_json(spec.read_bytes()), int(os.environ.get("RANK", 0))
    watch.start()
    watch.ignore(job.folder, spec.parent)
    try:
        job.folder.mkdir(parents=True, exist_ok=True)
        if is_confined(job):
            confine_job(job, spec)  # before its imports, which may start threads
        if not isinstance(job, RankJob | ScriptJob):
            forbid_kernels()
        module = importlib.import_module(_MODULES[type(job)])
        if threads := os.environ.get("MATRIX_THREADS"):
            importlib.import_module("torch").set_num_threads(int(threads))
        if spill := sys.modules.get("runners.observe.spill"):  # not imported here, since it needs torch
            spill.spill_into(job.folder)
        if isinstance(job, specs.CellJob) and job.cell.backend.fit and job.device == "cpu":
            importlib.import_module("runners.observe.half_products").multiply_in_fp32()
        module.run(job)
        # This file proves that the job finished. Exit code 0 could also come from a library's `os._exit`.
        watch.seen().outside(job.folder, spec.parent).write(done_file(spec, rank))
    except BaseException as error:
        crash = Crash.of(error)
        if confined := process.current():
            crash = crash.but(message=journal.explain(error, crash.message, job.folder, confined.refusal))
        # Our own frames would push what the user's code printed out of the log's tail.
        if isinstance(error, UsageError) and not error.__cause__:
            print(crash.message, file=sys.stderr)
        else:
            traceback.print_exc()
        crash.write(crash_file(spec, rank))
        reads = watch.seen().outside(job.folder, spec.parent)
        reads.but(is_partial=True).write(until_crash(done_file(spec, rank)))
        return 1
    return 0


def run_in_foreground(spec: Path) -> int:
    """Runs a job in this process, as for a debugger, with the environment that a parent would give it."""
    job = _JOB.validate_json(spec.read_bytes())
    backend = job.cell.backend if isinstance(job, RankJob | ScriptJob) else None
    if isinstance(job, RankJob | ScriptJob):
        num_ranks = (getattr(job, "reload", None) or job.cell).layout.num_ranks
        if num_ranks > int(os.environ.get("WORLD_SIZE", 1)):
            sys.exit(
                f"This job has {num_ranks} ranks. Start it with: python -m runners.launch.torchrun "
                f"--nproc-per-node={num_ranks} -m runners.worker {shlex.quote(str(spec))}"
            )
        if isinstance(job, RankJob) and not job.reload:
            # Engines refuse to save over the checkpoint that an earlier run of this job left.
            shutil.rmtree(job.checkpoint, ignore_errors=True)
    os.environ.update(job_environment(getattr(job, "device", "cpu"), backend))
    hide_packages()
    if is_confined(job):
        os.environ[process.TEMPORARY] = tempfile.mkdtemp(prefix="matrix-")
        # The job may write beside its spec, which the user may have copied elsewhere.
        if spec.parent.resolve() not in (job.folder.resolve(), job.folder.parent.resolve()):
            job.folder.mkdir(parents=True, exist_ok=True)
            spec = job.folder / spec.name
            job.write(spec)
    return main(spec)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not os.path.isfile(sys.argv[1]):
        sys.exit("usage: python -m runners.worker SPEC.json. dump=true keeps specs in cells/ID/work/.")
    sys.exit(run_in_foreground(whole_spec(Path(sys.argv[1]))))
