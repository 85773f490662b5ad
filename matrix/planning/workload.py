"""All the cells that one command asks for, and which job runs which."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from matrix.config.axes import AxisResolver
from matrix.config.command_line.compose import JobRequest
from matrix.config.settings import Settings
from matrix.planning.planner import Planner, Task
from matrix.planning.probe import Prober
from matrix.planning.sweep.expand import expand
from runners.errors import UsageError
from runners.execute.fitting.sizing import relative_cost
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
        jobs.append([task for task in _select_shard(planned[key], settings) if task.cell.id not in taken])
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


def _select_shard(tasks: Sequence[Task], settings: Settings) -> list[Task]:
    if settings.shard is None:
        if settings.shards > 1:
            raise UsageError(
                f"Add shard=N to run one shard, or -m 'shard=range({settings.shards})' to run them all."
            )
        return list(tasks)
    if settings.shard >= settings.shards:
        raise UsageError(
            f"shard={settings.shard} needs shards={settings.shard + 1} or more; shards count from 0."
        )
    owners = _assign_shards(tasks, settings.shards)
    return [task for task, owner in zip(tasks, owners, strict=True) if owner == settings.shard]


def _assign_shards(tasks: Sequence[Task], num_shards: int) -> list[int]:
    """Each task's shard. Cells that share a reference are lined up, and the line is cut into equal costs."""
    groups = defaultdict(list)
    for index, task in enumerate(tasks):
        groups[task.cell.model.name, task.cell.dtype.name, task.cell.input.name].append(index)
    costs = [relative_cost(task.cell) for task in tasks]
    owners = [0] * len(tasks)
    left = sum(costs)
    shard, load = 0, 0.0
    for index in itertools.chain(*groups.values()):
        # A shard's fair share is recomputed from the cost that is left, so that one huge cell does not leave
        # later shards empty.
        if load and shard < num_shards - 1 and load + costs[index] / 2 > left / (num_shards - shard):
            left -= load
            shard, load = shard + 1, 0.0
        owners[index] = shard
        load += costs[index]
    return owners
