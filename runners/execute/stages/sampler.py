"""Hands the trained weights to a sampler, and has the trainer score what that generates."""

from runners.declared.runs import MAIN, RESCORE, SAMPLER
from runners.execute.attempt import Attempt
from runners.execute.sites import engine_site
from runners.execute.stages.engine import main_job
from runners.jobs.outputs import BATCH
from runners.jobs.specs import HandoverJob
from runners.launch.launcher import JobFailed


def run(attempt: Attempt) -> None:
    cell, trainer, handover = attempt.cell, main_job(attempt), attempt.work / "handover"
    export = HandoverJob(
        folder=attempt.work,
        cell=cell,
        device=trainer.device,
        weights=attempt.weights,
        trace=attempt.traces[MAIN],
        handover=handover,
    )
    attempt.launch("handover", export, attempt.reference_site)
    if not handover.exists():  # the trainer had nothing right to hand over, and the judge says why
        return
    sampler = trainer.but(
        folder=attempt.work / SAMPLER, cell=cell.sampler_cell, shares_gpus=False, update=handover
    )
    try:
        attempt.launch("sampler", sampler, engine_site(sampler.cell, attempt.bench.site), 1)
    except JobFailed as failure:
        reason = f"{failure} (in the sampler {sampler.cell.backend.name})"
        raise JobFailed(failure.status, reason, failure.log, failure.asides) from None
    rescore = trainer.but(
        folder=attempt.work / RESCORE, cell=cell.scorer_cell, weights=handover, batch=sampler.folder / BATCH
    )
    attempt.launch("rescore", rescore, engine_site(cell, attempt.bench.site), cell.layout.num_ranks)
    attempt.traces |= {SAMPLER: sampler.folder, RESCORE: rescore.folder}
    attempt.measurement.read_reports(sampler.cell, sampler.folder, cell.checks_that_need(SAMPLER))
