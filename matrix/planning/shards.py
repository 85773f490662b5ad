"""Picks the part of a sweep that one job runs."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from matrix.config.settings import Settings
from matrix.planning.planner import Task
from runners.errors import UsageError
from runners.execute.fitting.sizing import relative_cost


def select(tasks: Sequence[Task], settings: Settings) -> list[Task]:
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
    owners = assign(tasks, settings.shards)
    return [task for task, owner in zip(tasks, owners, strict=True) if owner == settings.shard]


def assign(tasks: Sequence[Task], num_shards: int) -> list[int]:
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
