"""Plans and runs command lines on one set of warm processes, and makes no reports."""

from collections.abc import Sequence
from pathlib import Path

from matrix.config.axes import AxisResolver
from matrix.config.catalog import Catalog
from matrix.config.command_line.argv import parse_command_line
from matrix.config.command_line.compose import compose_requests
from matrix.planning.probe import Prober
from matrix.planning.workload import Workload, plan_workload
from matrix.running.locks import claim
from matrix.running.out import begin_run, read_result
from matrix.running.ownership import require_ours
from matrix.running.schedule import Scheduler
from matrix.running.work import make_plan, share_out_work
from runners.execute.caching.cache import open_cache
from runners.launch.launcher import Launcher
from runners.result import CellResult


class Trials:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self._axes: AxisResolver | None = None  # all trials have the same config folders

    def plan(self, arguments: Sequence[str], runs_here: bool = True) -> Workload:
        line = parse_command_line(arguments)
        requests = compose_requests(line)
        self._axes = self._axes or AxisResolver(Catalog(line.config_dirs))
        cache = open_cache(requests[0].settings.cache_gib, self.launcher.inventory)
        return plan_workload(requests, self._axes, Prober(self.launcher, cache), runs_here)

    def run(self, workload: Workload, out: Path) -> list[CellResult]:
        """`out` becomes the folder of a run, from which `matrix.merge` can make the reports."""
        plan = make_plan(workload)
        require_ours(out)
        with claim(out):
            begin_run(out, plan)
            for work in share_out_work(workload, out, plan.run_id):
                settings = work.settings.but(fail_fast=False)
                schedule = Scheduler(work.but(settings=settings), self.launcher, lambda _: None)
                schedule.run()
                schedule.runner.cache.trim()
        return [read_result(out, cell, plan.run_id) for cell in plan.cells if cell.selected]
