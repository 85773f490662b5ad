"""Hands the trained weights to a sampler, and has the trainer score what that generates."""

from runners.declared.runs import MAIN, RESCORE, SAMPLER
from runners.execute.attempt import Attempt
from runners.execute.sites import engine_site
from runners.execute.stages.engine import main_job
from runners.generation import ADAPTER_FILE, adapter_folder
from runners.jobs.outputs import BATCH
from runners.jobs.specs import HandoverJob
from runners.launch.launcher import JobFailed


def run(attempt: Attempt) -> None:
    cell, trainer = attempt.cell, main_job(attempt)
    handovers = tuple(attempt.work / f"handover{number + 1}" for number in range(cell.updates))
    export = HandoverJob(
        folder=attempt.work,
        cell=cell,
        device=trainer.device,
        weights=attempt.weights,
        trace=attempt.traces[MAIN],
        handovers=handovers,
    )
    attempt.launch("handover", export, attempt.reference_site)
    if not handovers[-1].exists():  # the trainer had nothing right to hand over, and the judge says why
        return
    site, num_ranks = engine_site(cell.sampler_cell, attempt.bench.site), cell.sampler_layout.num_ranks
    sampler = trainer.but(
        folder=attempt.work / SAMPLER,
        cell=cell.sampler_cell,
        shares_gpus=site.shares_gpus(num_ranks),
        updates=handovers,
    )
    try:
        attempt.launch("sampler", sampler, site, num_ranks)
    except JobFailed as failure:
        reason = f"{failure} (in the sampler {sampler.cell.backend.name})"
        raise JobFailed(failure.status, reason, failure.log, failure.asides) from None
    scorer, weights = cell.scorer_cell, handovers[-1]
    if adapter := cell.model.adapter:
        trained = adapter.but(file=adapter_folder(handovers[-1]) / ADAPTER_FILE)
        scorer, weights = scorer.but(model=cell.model.but(adapter=trained)), attempt.weights
    rescore = trainer.but(
        folder=attempt.work / RESCORE, cell=scorer, weights=weights, batch=sampler.folder / BATCH
    )
    attempt.launch("rescore", rescore, engine_site(cell, attempt.bench.site), cell.layout.num_ranks)
    attempt.traces |= {SAMPLER: sampler.folder, RESCORE: rescore.folder}
    attempt.measurement.read_reports(sampler.cell, sampler.folder, cell.checks_that_need(SAMPLER))
