"""The runs of a script with its dropout on. No truth can judge them, so they are compared with themselves."""

import math
import shutil
from pathlib import Path

from runners.declared.commands import EMPTY_FOLDER
from runners.declared.runs import DROPOUT, INTERRUPTED, LEFT_BEHIND, MAIN, RELOAD, UNBROKEN
from runners.errors import first_few
from runners.execute.attempt import Attempt
from runners.execute.stages import script
from runners.jobs.marks import Mark
from runners.jobs.specs import ScriptJob
from runners.launch.launcher import JobFailed
from runners.notes import not_tested
from runners.recipe import STEPS_AFTER_RELOAD
from runners.result import Status


def run_recomputation(attempt: Attempt) -> None:
    """One step, and only of a script that has dropout and recomputes."""
    if Mark.RECOMPUTES_DROPOUT.is_in(attempt.traces[MAIN]):
        _launch(attempt, _job(attempt, DROPOUT, 1), "with its dropout on")


def run_resume(attempt: Attempt) -> None:
    """The script runs past its checkpoint, and then starts again from the folder as it was on the way."""
    num_steps, name = attempt.cell.steps, attempt.cell.backend.name
    unbroken = _job(attempt, UNBROKEN, num_steps + STEPS_AFTER_RELOAD)
    _launch(attempt, unbroken, "in the run that was to save a checkpoint")
    if Mark.FAILED_AFTER_TRAINING.is_in(unbroken.folder):
        note = f"{name} failed after its training, so what it would then have saved was not tested."
        attempt.measurement.notes += (not_tested(note),)
    scratch, interrupted = unbroken.scratch, unbroken.folder / INTERRUPTED
    left = scratch.rename(unbroken.folder / LEFT_BEHIND)
    if interrupted.exists():
        interrupted.rename(scratch)
    else:  # the script ended before that step
        shutil.copytree(left, scratch, symlinks=True)
    _require_checkpoint(attempt, scratch)
    held = first_few(sorted({_first_part(path.relative_to(scratch)) for path in _written(scratch)}), 6)
    when = f"when it was started with `resume_with`, in a folder that had {held} after step {num_steps}"
    _launch(attempt, _job(attempt, RELOAD, STEPS_AFTER_RELOAD), when)


def _job(attempt: Attempt, run: str, num_steps: int) -> ScriptJob:
    main = script.main_job(attempt)
    cell = main.cell.but(checks=main.cell.checks_that_need(RELOAD) if run != DROPOUT else (), steps=num_steps)
    return main.but(folder=attempt.work / run, run=run, cell=cell, keeps_noise=True)


def _launch(attempt: Attempt, job: ScriptJob, when: str) -> None:
    try:
        script.launch(attempt, job.run, job)
    except JobFailed as failure:
        raise JobFailed(failure.status, f"{when}, {failure}", failure.log, failure.asides) from None
    attempt.traces[job.run] = job.folder


def _require_checkpoint(attempt: Attempt, scratch: Path) -> None:
    """Whatever its format, a checkpoint has at least a byte for each trained weight."""
    cell, parameters = attempt.cell, attempt.cell.model.traits.parameters
    num_trained = sum(math.prod(parameters[name].shape) for name in parameters.trained)
    if sum(path.stat().st_size for path in _written(scratch)) < num_trained:
        raise JobFailed(
            Status.UNJUDGED,
            f"the script saved no checkpoint in {{scratch}} by step {cell.steps}. Have it save sooner, as "
            f"Trainer's --save_steps {min(2, cell.steps)} does, or raise steps=",
        )


def _written(scratch: Path) -> list[Path]:
    """Its other files are links to the user's."""
    return [path for path in scratch.rglob("*") if path.is_file() and not path.is_symlink()]


def _first_part(path: Path) -> str:
    return path.parts[path.parts[0] == EMPTY_FOLDER]
