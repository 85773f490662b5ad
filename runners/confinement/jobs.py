"""Which jobs are confined, and what each may change."""

from pathlib import Path

from runners.confinement import process
from runners.confinement.places import entries
from runners.jobs.specs import BaseJob, JudgeJob, ReplayJob, ScriptJob
from runners.privacy.private import cache_home


def is_confined(job: BaseJob) -> bool:
    """Whether the job runs a script, or its `objective`, its model's class or its optimizer's.

    An engine's ranks are not confined. Their patches and classes are written for matrix, and get no outputs.
    """
    return isinstance(job, ScriptJob | ReplayJob | JudgeJob) and bool(job.cell.backend.script)


def confine_job(job: BaseJob, spec: Path) -> None:
    assert isinstance(job, ScriptJob | ReplayJob | JudgeJob) and job.cell.backend.script
    own = [spec.parent, job.dump.parent] if isinstance(job, JudgeJob) else [spec.parent]
    given = entries(job.weights)
    adapter = job.cell.model.adapter
    if adapter and adapter.file:
        given += entries(adapter.file.parent)
    # Any of these may lie in a cache that is writable, as the files of a Hub model do.
    precious = [*given, job.cell.backend.script.folder, Path.cwd(), cache_home() / "matrix"]
    process.confine(job.folder, own, precious)
