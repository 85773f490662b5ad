"""The stages of a script: its ranks, and then a reference for what they turned out to train on."""

import shutil
from dataclasses import replace

from runners.confinement import journal
from runners.declared.runs import MAIN, SURVEY
from runners.execute.attempt import Attempt
from runners.jobs import outputs
from runners.jobs.marks import Mark
from runners.jobs.specs import ReplayJob, ScriptJob
from runners.launch.gpu import tf32
from runners.launch.launcher import JobFailed
from runners.launch.site import Site
from runners.notes import not_tested
from runners.result import Status


def run_ranks(attempt: Attempt) -> None:
    """The floor follows a script's own choice of TF32, as Trainer's under `--tf32` or `--torch_compile`."""
    attempt.traces[MAIN] = attempt.work / MAIN
    uses_tf32 = _run_script(attempt)
    if uses_tf32 and not tf32.is_asked_for(attempt.cell.backend.env):
        # Our defaults overruled it, and CUDA's libraries read those once in a process.
        shutil.rmtree(attempt.traces[MAIN])
        attempt.engine_site = _with_tf32(attempt.engine_site, True)
        uses_tf32 = _run_script(attempt)
    if uses_tf32 != tf32.is_asked_for(attempt.reference_site.env):
        attempt.reference_site = _with_tf32(attempt.reference_site, uses_tf32)
    attempt.measurement.tf32 = uses_tf32


def _with_tf32(site: Site, is_on: bool) -> Site:
    return replace(site, env={**site.env, **tf32.asking(is_on)})


def _run_script(attempt: Attempt) -> bool:
    """Returns whether it used TF32."""
    job = main_job(attempt)
    launch(attempt, "ranks", job)
    return any(report.tf32 for report in outputs.read_reports(job.folder, job.cell.layout.num_ranks))


def main_job(attempt: Attempt) -> ScriptJob:
    """The other runs' jobs are variations of it."""
    cell, site = attempt.described, attempt.engine_site
    return ScriptJob(
        folder=attempt.work / MAIN,
        cell=cell,
        device=site.device,
        weights=attempt.weights,
        shares_gpus=site.shares_gpus(cell.layout.num_ranks),
    )


def launch(attempt: Attempt, name: str, job: ScriptJob) -> None:
    """Starts it plainly, and again with what it turns out to lack: torchrun's variables, or CUDA."""
    is_plain = job.cell.layout.num_ranks == 1 and not attempt.needs_torchrun
    try:
        _launch(attempt, name, job.but(is_plain=is_plain, redirects_cuda=attempt.needs_cuda))
    except JobFailed as failure:
        is_first = job.run in (MAIN, SURVEY)
        lacks_cuda = Mark.MAY_NEED_CUDA.is_in(job.folder) and not attempt.needs_cuda
        if not (is_first and (lacks_cuda or (is_plain and Mark.MAY_NEED_TORCHRUN.is_in(job.folder)))):
            raise
        shutil.rmtree(job.folder)
        for rank in range(job.cell.layout.num_ranks):
            outputs.crash_file(attempt.work / f"{name}.json", rank).unlink(missing_ok=True)
        if job.run == SURVEY and failure.log:  # only its tail is shown, which would repeat itself
            failure.log.unlink()
        attempt.needs_cuda |= lacks_cuda
        attempt.needs_torchrun |= not lacks_cuda
        launch(attempt, name, job)
        if not lacks_cuda:
            note = (
                f"{job.cell.backend.name} was started as under torchrun, since as a plain process {failure}"
            )
            attempt.measurement.notes += (not_tested(f"{note.rstrip('.')}."),)


def _launch(attempt: Attempt, name: str, job: ScriptJob) -> None:
    cell, folder = job.cell, job.folder
    try:
        attempt.launch(name, job, attempt.engine_site, cell.layout.num_ranks)
    except JobFailed as failure:
        if failure.status is not Status.TIMEOUT:
            raise
        progress = outputs.progress_file(folder, 0)
        where = progress.read_text() if progress.exists() else "before it started"
        reason = f"the script hangs {where}, or needs a longer timeout=; the logs hold its stacks"
        reason = ". ".join([reason, *journal.notes(folder, cell.backend.name)])
        raise JobFailed(Status.ERROR, reason, failure.log) from None


def replay(attempt: Attempt) -> None:
    attempt.reference = attempt.work / "reference"
    job = ReplayJob(
        folder=attempt.reference,
        cell=attempt.cell,
        device=attempt.reference_site.device,
        weights=attempt.weights,
        trace=attempt.traces[MAIN],
    )
    attempt.launch("replay", job, attempt.reference_site)
    replayed = outputs.Replayed.read(job.folder / outputs.REPLAYED)
    attempt.measurement.add(replayed.results)
    if not attempt.open_checks:
        return
    attempt.cell, attempt.unknown_loss = replayed.cell, replayed.unknown_loss
    attempt.first_weights = replayed.weights
    attempt.measurement.tf32 = outputs.ReferenceSummary.read(job.folder / outputs.SUMMARY).tf32
    attempt.measurement.notes += replayed.notes


def read_reports(attempt: Attempt) -> None:
    attempt.measurement.read_reports(attempt.cell, attempt.traces[MAIN], attempt.cell.runnable)
