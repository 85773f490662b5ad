"""Turns a workload into what a run writes down: the plan of all its cells, and each job's share of them."""

import uuid
from pathlib import Path

from matrix.config.settings import Settings
from matrix.planning.planner import Task
from matrix.planning.workload import Workload
from matrix.running.out import PlannedCell, RunPlan
from runners.base.records import Record
from runners.privacy.published.results import shown_axes, shown_id
from runners.privacy.secrets.declared import DeclaredValues, as_setting, declared


class Assignment(Record):
    """All that a job needs, wherever it runs. It holds secrets and data, so it is no file of `out`."""

    out: Path
    run_id: str
    tasks: tuple[Task, ...]
    declared: DeclaredValues
    settings: Settings


def make_plan(workload: Workload) -> RunPlan:
    chosen = {task.cell.id for job in workload.jobs for task in job}
    cells = [
        PlannedCell(
            id=shown_id(task.cell),
            axes=shown_axes(task.cell),
            checks=task.cell.checks,
            miniature=task.cell.model.miniature,
            rerun=task.rerun,
            selected=cell_id in chosen,
        )
        for cell_id, task in workload.tasks.items()
    ]
    sweeps = [name for request in workload.requests for name in request.settings.sweep.name or ()]
    named_checks = dict.fromkeys(check for task in workload.tasks.values() for check in task.named_checks)
    return RunPlan(
        run_id=uuid.uuid4().hex,
        title=", ".join(map(as_setting, dict.fromkeys(sweeps))),
        cells=tuple(cells),
        named_checks=tuple(named_checks),
        require_all=workload.requests[0].settings.require_all,
    )


def share_out_work(workload: Workload, out: Path, run_id: str) -> list[Assignment]:
    out = out.absolute()
    return [
        Assignment(out=out, run_id=run_id, tasks=tuple(job), declared=declared(), settings=request.settings)
        for request, job in zip(workload.requests, workload.jobs, strict=True)
    ]
