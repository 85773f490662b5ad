"""Runs one job's cells on this machine, several at once, and writes each result."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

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


class Scheduler:
    def __init__(
        self,
        work: Assignment,
        launcher: Launcher,
        on_result: Callable[[CellResult], None],
        follows_driver: bool = False,
    ) -> None:
        self.work, self.launcher, self.on_result = work, launcher, on_result
        self.follows_driver = follows_driver
        machine = survey_machine()
        placement = Placement(
            machine, choose_device(work.device, machine), work.max_cpu_ranks, work.ranks_per_gpu
        )
        pool = Pool(machine, limit_cores=work.jobs is None)
        cache = open_cache(work.cache_gib, launcher.inventory)
        self.runner = Runner(launcher, cache, placement, pool, work.timeout)
        self.num_workers = work.jobs or max(2, machine.num_cores + 1, len(machine.gpus))
        self._lock = threading.Lock()

    def run(self) -> None:
        if self._must_stop():
            return
        self._queue = iter(self._in_order(self._left_to_run()))
        with ThreadPoolExecutor(self.num_workers) as pool:
            try:
                working = {pool.submit(self._work_through) for _ in range(self.num_workers)}
                while working:
                    done, working = wait(working, _POLL_SECONDS, return_when="FIRST_EXCEPTION")
                    for worker in done:
                        worker.result()
                    if self._must_stop():
                        raise Stopped
            except BaseException as error:
                self._queue = iter(())
                self.launcher.stop()
                if not isinstance(error, Stopped):
                    raise

    def _must_stop(self) -> bool:
        out = self.work.out
        return is_stopped(out, self.work.run_id) or (self.follows_driver and not has_driver(out))

    def _left_to_run(self) -> list[Task]:
        tasks = [task for task in self.work.tasks if not (self.work.resume and self._keep_earlier(task))]
        kinds = {(cell.backend.name, cell.model.name): cell for task in tasks if (cell := task.cell).runnable}
        for cell in kinds.values():
            self.runner.warm_up(cell)
        return tasks

    def _work_through(self) -> None:
        while not self._must_stop():
            with self._lock:
                task = next(self._queue, None)
            if task is None:
                return
            self._run_one(task)

    def _in_order(self, tasks: Sequence[Task]) -> list[Task]:
        """On GPUs the largest cells go first, and the small ones fill the gaps."""
        if self.runner.device == "cpu":
            return list(tasks)
        return sorted(tasks, key=lambda task: -task.cell.layout.num_ranks)

    def _run_one(self, task: Task) -> None:
        self._deliver(run_cell(self.runner, task, cell_folder(self.work.out, shown_id(task.cell))), task)
        if task.cell.runnable and not task.cell.model.miniature:
            self.runner.cache.trim()

    def _deliver(self, result: CellResult, task: Task) -> None:
        result = result.but(run_id=self.work.run_id, rerun=task.rerun)
        result.write(cell_folder(self.work.out, result.id) / "result.json")
        self.on_result(result)
        if self.work.fail_fast and any(
            check.status.fails_run(self.work.require_all) for check in result.checks
        ):
            stop_jobs(self.work.out, self.work.run_id)

    def _keep_earlier(self, task: Task) -> bool:
        folder = cell_folder(self.work.out, shown_id(task.cell))
        try:
            earlier = CellResult.read(folder / "result.json")
            is_kept = (
                bool(task.cell.runnable)
                and all(
                    check.status.measured for check in earlier.checks if check.check in task.cell.runnable
                )
                and is_unchanged(self.runner, task.cell, earlier, folder)
            )
        except (OSError, ValueError, JobFailed):
            return False
        if is_kept:
            self._deliver(earlier, task)
        return is_kept
