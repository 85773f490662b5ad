"""With model=own, the stage that finds out what the model is: the script builds it on one rank."""

from pathlib import Path

from runners.cell import Model
from runners.execute.attempt import Attempt
from runners.execute.stages import script
from runners.jobs.outputs import OWN_DESCRIPTION, OWN_MODEL, OWN_TRAITS, obstacle_in
from runners.jobs.specs import Description
from runners.launch.launcher import JobFailed
from runners.layout import Layout
from runners.result import Status
from runners.traits import OWN, Traits

_RUN = "built"


def describe(attempt: Attempt) -> None:
    attempt.weights = folder = attempt.work / _RUN
    job = script.main_job(attempt)
    job = job.but(folder=folder, cell=job.cell.but(layout=Layout()), shares_gpus=False)
    try:
        script.launch(attempt, _RUN, job)
    except JobFailed as failure:
        hint = " (on one rank, where model=own has it build its model)"
        if attempt.cell.layout.num_ranks == 1:
            raise
        raise JobFailed(failure.status, f"{failure}{hint}", failure.log, (*failure.asides, hint)) from None
    attempt.cell = attempt.described = attempt.cell.but(model=_read(attempt.cell.model, folder))


def _read(planned: Model, folder: Path) -> Model:
    if (folder / OWN_DESCRIPTION).exists():
        return Model(name=OWN, miniature=True, **dict(Description.read(folder / OWN_DESCRIPTION)))
    if not (folder / OWN_TRAITS).exists():
        raise JobFailed(Status.UNJUDGED, f"the truth cannot follow {obstacle_in(folder)}")
    return planned.but(traits=Traits.read(folder / OWN_TRAITS), pickled=folder / OWN_MODEL)
