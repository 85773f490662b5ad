"""Has the judge give a verdict on each check that is still open."""

from runners.backends.spec import spec_of
from runners.execute.attempt import Attempt
from runners.jobs.outputs import VERDICTS, Verdicts
from runners.jobs.specs import JudgeJob


def run(attempt: Attempt) -> None:
    cell, spec = attempt.cell, spec_of(attempt.cell.backend)
    job = JudgeJob(
        folder=attempt.work,
        cell=cell.but(checks=attempt.open_checks),
        device=attempt.reference_site.device,
        weights=attempt.first_weights or attempt.weights,
        reference=attempt.reference,
        traces=attempt.traces,
        dump=attempt.folder / "dump",
        unknown_loss=attempt.unknown_loss,
        can_lower_clip=spec.runs_itself or bool(spec.clip_option and cell.recipe.clip),
    )
    attempt.launch("judge", job, attempt.reference_site)
    attempt.measurement.add_verdicts(Verdicts.read(job.folder / VERDICTS))
