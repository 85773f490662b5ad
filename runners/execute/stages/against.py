"""Records the cell's runs once more, on the backend that it is compared with: its twin."""

from collections.abc import Callable
from dataclasses import replace

from runners.declared.runs import AGAINST, of_twin
from runners.execute.attempt import Attempt
from runners.launch.launcher import JobFailed


def run(attempt: Attempt, record_traces: Callable[[Attempt], None]) -> None:
    twin = attempt.held.enter_context(_twin_of(attempt))
    record_traces(twin)
    for result in twin.measurement.results.values():
        if not result.status.measured:
            reason = f"{result.reason} (on {twin.cell.backend.name}, which the cell is held against)"
            raise JobFailed(result.status, reason, twin.measurement.failed_log, result.asides)
    attempt.traces |= {of_twin(name): folder for name, folder in twin.traces.items()}


def _twin_of(attempt: Attempt) -> Attempt:
    cell = attempt.planned
    assert cell.twin
    # With the cell's own reload first, so that what follows it can be compared too.
    reloads = sorted(cell.twin.reloads, key=lambda reload: reload not in cell.reloads[:1])
    other = cell.twin.but(checks=cell.runnable, reloads=tuple(reloads))
    twin = Attempt(attempt.bench.placement.with_one_reload(other), attempt.folder / AGAINST, attempt.bench)
    if other.backend.name == cell.backend.name:
        # Ranks that are forked from one parent share its hash seed, addresses and random state.
        twin.engine_site = replace(twin.engine_site, env={"MATRIX_SECOND_RUN": "1"})
    return twin
