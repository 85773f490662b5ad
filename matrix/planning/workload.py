"""All the cells that one command asks for, and which job runs which."""

from collections.abc import Sequence
from dataclasses import dataclass

from matrix.config.axes import AxisResolver
from matrix.config.command_line.compose import JobRequest
from matrix.planning.planner import Planner, Task
from matrix.planning.probe import Prober
from matrix.planning.shards import select
from matrix.planning.sweep.expand import expand
from runners.errors import UsageError
from runners.launch.machine.devices import choose_device, survey_machine
from runners.launch.site import Site


@dataclass(frozen=True)
class Workload:
    requests: Sequence[JobRequest]
    tasks: dict[str, Task]  # by cell id, in the sweep's order; includes shards that run elsewhere
    jobs: list[list[Task]]  # for each request

    @property
    def selected(self) -> list[Task]:
        chosen = {task.cell.id for job in self.jobs for task in job}
        return [task for cell_id, task in self.tasks.items() if cell_id in chosen]


def plan_workload(
    requests: Sequence[JobRequest], axes: AxisResolver, prober: Prober, runs_here: bool
) -> Workload:
    """Plans the cells of all jobs, so that each job is validated before one starts."""
    planned: dict[str, list[Task]] = {}
    tasks: dict[str, Task] = {}
    jobs, taken = [], set()
    for request in requests:
        settings = request.settings
        # The shards of one sweep are planned once.
        key = settings.but(shard=None).model_dump_json()
        if key not in planned:
            planned[key] = _plan(request, axes, prober, runs_here)
            for task in planned[key]:
                if tasks.setdefault(task.cell.id, task).cell != task.cell:
                    raise UsageError(f"Two jobs ask different things of {task.cell.id}. Run them apart.")
        jobs.append([task for task in select(planned[key], settings) if task.cell.id not in taken])
        taken |= {task.cell.id for task in jobs[-1]}
    if not tasks:
        raise UsageError("The sweep is empty: `exclude` and the command line leave no cell.")
    return Workload(requests, tasks, jobs)


def _plan(request: JobRequest, axes: AxisResolver, prober: Prober, runs_here: bool) -> list[Task]:
    settings = request.settings
    ranks = range(settings.min_ranks, (settings.max_ranks or 1 << 62) + 1)
    planner = Planner(request, axes, prober)
    entries = {
        point: entry
        for point, entry in expand(request, axes, planner.support).items()
        if axes.layout(point.layout).num_ranks in ranks
    }
    if runs_here and not settings.dry_run:
        device = choose_device(settings.device, survey_machine())
        for point in entries:
            num_ranks = axes.layout(point.layout).num_ranks
            if device == "cpu" and num_ranks > settings.max_cpu_ranks:
                raise UsageError(
                    f"{point.layout} needs {num_ranks} CPU ranks, and the cap is {settings.max_cpu_ranks}. "
                    "Raise max_cpu_ranks=, or leave it out with max_ranks=."
                )
        # Start importing the engines now, so that this overlaps with describing the models.
        for backend in map(planner.backends.tested, dict.fromkeys(point.backend for point in entries)):
            prober.launcher.warm_up(Site(device, backend=backend, preload=backend.preload))
    return planner.plan(entries)
