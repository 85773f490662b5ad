"""The stages of a cell, in order. A check only names the runs that it needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from runners.backends.spec import spec_of
from runners.cell import Cell, Check
from runners.declared.check_specs import CHECK_SPECS
from runners.declared.runs import AGAINST, DROPOUT, RELOAD, SAMPLER
from runners.execute.attempt import Attempt, Bench
from runners.execute.measurement import Measurement
from runners.execute.stages import against, engine, inputs, judge, sampler, script, script_noise
from runners.launch.launcher import JobFailed


@dataclass(frozen=True)
class Stage:
    perform: Callable[[Attempt], None]
    run: str | None = None  # it serves only the checks that name this run; None: it serves all
    is_for_the_judge: bool = False  # it is left out where only the traces are wanted

    def serves(self, check: Check, cell: Cell) -> bool:
        spec = CHECK_SPECS[check]
        if self.run is None or self.run in (*spec.runs, *spec.optional_runs):
            return True
        return spec.compares_all and bool(cell.checks_that_need(self.run))


def _run_against(attempt: Attempt) -> None:
    def record_traces(twin: Attempt) -> None:
        _go_through([stage for stage in _stages_of(twin.cell) if not stage.is_for_the_judge], twin)

    against.run(attempt, record_traces)


# matrix chooses an engine's tokens, so its reference comes first, and cells share it.
ENGINE_STAGES = (
    Stage(inputs.prepare_weights),
    Stage(inputs.compute_reference),
    Stage(engine.run_ranks),
    Stage(engine.run_reload, RELOAD),
    Stage(sampler.run, SAMPLER),
    Stage(_run_against, AGAINST, is_for_the_judge=True),
    Stage(judge.run, is_for_the_judge=True),
)
# A script chooses its own tokens, so its reference follows from its trace.
SCRIPT_STAGES = (
    Stage(inputs.prepare_weights),
    Stage(script.run_ranks),
    Stage(script.replay, is_for_the_judge=True),
    Stage(script.read_reports),
    Stage(script_noise.run_recomputation, DROPOUT, is_for_the_judge=True),
    Stage(script_noise.run_resume, RELOAD, is_for_the_judge=True),
    Stage(_run_against, AGAINST, is_for_the_judge=True),
    Stage(judge.run, is_for_the_judge=True),
)


def measure(cell: Cell, folder: Path, bench: Bench) -> Measurement:
    with Attempt(cell, folder, bench) as attempt:
        _go_through(_stages_of(cell), attempt)
    return attempt.measurement


def other_backends(cell: Cell) -> dict[str, Cell]:
    """By the name of the run, the cells that it starts on other backends than the cell's own."""
    others = {SAMPLER: cell.sampler_cell if cell.sampler else None, AGAINST: cell.twin}
    return {run: other for run, other in others.items() if other}


def _stages_of(cell: Cell) -> Sequence[Stage]:
    return SCRIPT_STAGES if spec_of(cell.backend).runs_itself else ENGINE_STAGES


def _go_through(stages: Sequence[Stage], attempt: Attempt) -> None:
    """A stage that fails costs only the checks that it serves."""
    for stage in stages:
        served = [check for check in attempt.open_checks if stage.serves(check, attempt.cell)]
        if not served:
            continue
        try:
            stage.perform(attempt)
        except JobFailed as failure:
            attempt.record_failure(failure, served)
