"""The runs of an engine's ranks: the main one, and the one that starts from its checkpoint."""

from runners.cell import Check
from runners.declared.check_specs import CHECK_SPECS
from runners.declared.phases import EVERY_STEP, MERGED, TRAINED, has_ended, step_phase
from runners.declared.runs import MAIN, RELOAD
from runners.execute.attempt import Attempt
from runners.jobs.outputs import BATCH, SUMMARY, ReferenceSummary
from runners.jobs.specs import RankJob
from runners.launch.launcher import JobFailed
from runners.result import Status


def main_job(attempt: Attempt) -> RankJob:
    """The other runs' jobs are variations of it."""
    cell, site = attempt.cell, attempt.engine_site
    return RankJob(
        folder=attempt.work / MAIN,
        cell=cell,
        device=site.device,
        weights=attempt.weights,
        batch=attempt.reference / BATCH,
        clip=ReferenceSummary.read(attempt.reference / SUMMARY).clip,
        checkpoint=attempt.work / "checkpoint",
        shares_gpus=site.shares_gpus(cell.layout.num_ranks),
    )


def run_ranks(attempt: Attempt) -> None:
    job = main_job(attempt)
    attempt.traces[MAIN] = job.folder
    try:
        attempt.launch("ranks", job, attempt.engine_site, job.cell.layout.num_ranks)
    except JobFailed as failure:
        attempt.record_failure(failure, _lost_checks(job, failure))
        return
    attempt.measurement.read_reports(job.cell, job.folder, job.cell.runnable)


def _lost_checks(job: RankJob, failure: JobFailed) -> tuple[Check, ...]:
    """The checks that cannot be judged after the ranks died. Some check must show that they did."""
    cell, backend = job.cell, job.cell.backend
    unfinished = tuple(
        check
        for check in cell.runnable
        if not CHECK_SPECS[check].compares_all and not _is_recorded(job, check)
    )
    # Hooks, an export or a checkpoint count as tested only if the ranks finish and write their reports.
    is_unproven = backend.hooks or backend.export or backend.checkpoint
    if is_unproven or failure.status is Status.TIMEOUT or not unfinished:
        return cell.runnable
    return unfinished


def _is_recorded(job: RankJob, check: Check) -> bool:
    spec, cell = CHECK_SPECS[check], job.cell
    phase = spec.last_phase
    if phase == EVERY_STEP:
        phase = step_phase(cell.num_steps - 1)
    elif phase == TRAINED and cell.model.adapter:
        phase = MERGED
    return not spec.runs and has_ended(job.folder, phase, cell.layout.num_ranks)


def run_reload(attempt: Attempt) -> None:
    """The ranks get no way to the first weights, so that a load which does nothing cannot pass."""
    saved, cell = main_job(attempt), attempt.cell
    reload, num_ranks = cell.reloads[0], cell.reloads[0].layout.num_ranks
    blind_model = cell.model if cell.model.trust_remote_code else cell.model.but(folder=None)
    job = saved.but(
        folder=attempt.work / RELOAD,
        cell=cell.but(model=blind_model, backend=cell.backend.but(checkpoint=None)),
        weights=saved.weights if cell.model.adapter else None,  # an adapter is saved without its base
        reload=reload,
        shares_gpus=attempt.engine_site.shares_gpus(num_ranks),
        clip=saved.clip if reload.restores_optimizer else cell.recipe.fresh_clip,
    )
    try:
        attempt.launch("reload", job, attempt.engine_site, num_ranks)
    except JobFailed as failure:
        # The backend chose this layout, so the user may never have asked for it.
        hint = f" (while reloading into {reload.layout.name}; reload_layout= picks another)"
        raise JobFailed(failure.status, f"{failure}{hint}", failure.log, (*failure.asides, hint)) from None
    attempt.traces[RELOAD] = job.folder
