"""Runs one job's cells on this machine, several at once, and writes each result."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait

from matrix.config.settings import Settings
from matrix.planning.planner import Task
from matrix.running.locks import has_driver, is_stopped, stop_jobs
from matrix.running.out import cell_folder
from matrix.running.private_run import is_unchanged, run_cell
from matrix.running.work import Assignment
from runners.execute.caching.cache import open_cache
from runners.execute.fitting.placement import Placement
from runners.execute.runner import Runner
from runners.launch.launcher import JobFailed, Launcher, Stopped
from runners.launch.machine.devices import choose_device, survey_machine
from runners.launch.machine.pool import Pool
from runners.privacy.published.results import shown_id
from runners.result import CellResult

_POLL_SECONDS = 0.3


def make_runner(settings: Settings, launcher: Launcher) -> Runner:
    machine = survey_machine()
    device = choose_device(settings.device, machine)
    placement = Placement(machine, device, settings.max_cpu_ranks, settings.ranks_per_gpu)
    pool = Pool(machine, limit_cores=settings.jobs is None)
    return Runner(
        launcher, open_cache(settings.cache_gib, launcher.inventory), placement, pool, settings.timeout
    )


class Scheduler:
    def __init__(
        self,
        work: Assignment,
        launcher: Launcher,
        on_result: Callable[[CellResult], None],
        follows_driver: bool = False,
    ) -> None:
        self.work = work
        self.launcher = launcher
        self.on_result = on_result
        self.follows_driver = follows_driver  # it stops when the driver has gone
        settings = work.settings
        self.runner = make_runner(settings, launcher)
        machine = self.runner.machine
        self.num_workers = settings.jobs or max(2, machine.num_cores + 1, len(machine.gpus))

    def run(self) -> None:
        if self._must_stop():
            return
        tasks = self._left_to_run()
        if self.runner.device != "cpu":  # the largest cells go first, and the small ones fill the gaps
            tasks.sort(key=lambda task: -task.cell.layout.num_ranks)
        queue = iter(tasks)  # the threads share it, and each task goes to one of them
        with ThreadPoolExecutor(self.num_workers) as pool:
            try:
                working = {pool.submit(self._work_through, queue) for _ in range(self.num_workers)}
                while working:
                    done, working = wait(working, _POLL_SECONDS, return_when="FIRST_EXCEPTION")
                    for worker in done:
                        worker.result()
                    if self._must_stop():
                        raise Stopped
            except BaseException as error:
                tasks.clear()
                self.launcher.stop()
                if not isinstance(error, Stopped):
                    raise

    def _must_stop(self) -> bool:
        out = self.work.out
        return is_stopped(out, self.work.run_id) or (self.follows_driver and not has_driver(out))

    def _left_to_run(self) -> list[Task]:
        tasks = list(self.work.tasks)
        if self.work.settings.resume:
            tasks = [task for task in tasks if not self._keep_earlier(task)]
        runnable = [task.cell for task in tasks if task.cell.runnable]
        kinds = {(cell.backend.name, cell.model.name): cell for cell in runnable}
        for cell in kinds.values():
            self.runner.warm_up(cell)
        return tasks

    def _work_through(self, queue: Iterator[Task]) -> None:
        for task in queue:
            if self._must_stop():
                return
            self._deliver(run_cell(self.runner, task, cell_folder(self.work.out, shown_id(task.cell))), task)
            if task.cell.runnable and not task.cell.model.miniature:
                self.runner.cache.trim()

    def _deliver(self, result: CellResult, task: Task) -> None:
        result = result.but(run_id=self.work.run_id, rerun=task.rerun, arguments=task.arguments)
        result.write(cell_folder(self.work.out, result.id) / "result.json")
        self.on_result(result)
        settings = self.work.settings
        if settings.fail_fast and any(row.status.fails_run(settings.require_all) for row in result.checks):
            stop_jobs(self.work.out, self.work.run_id)

    def _keep_earlier(self, task: Task) -> bool:
        """Delivers the earlier result if it is complete and still holds. Returns whether it did."""
        folder = cell_folder(self.work.out, shown_id(task.cell))
        runnable = task.cell.runnable
        try:
            earlier = CellResult.read(folder / "result.json")
            is_complete = all(row.status.measured for row in earlier.checks if row.check in runnable)
            if not (runnable and is_complete and is_unchanged(self.runner, task.cell, earlier, folder)):
                return False
        except (OSError, ValueError, JobFailed):
            return False
        self._deliver(earlier, task)
        return True
