"""Has one of Hydra's launchers run the planned jobs, and waits until all have ended.

Hydra only carries each job's number to where it runs. The job's cells wait for it in a file.
"""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from matrix.config.argv import CommandLine, quoted
from matrix.config.compose import own_hydra, search_path
from matrix.config.paths import CONF
from matrix.running import slurm
from matrix.running.interrupts import interruptible, stopping_first
from matrix.running.out import has_verdicts, stop_jobs, wait_for_jobs, work_in
from matrix.running.schedule import Schedule
from matrix.running.work import Work
from reports.progress import live_progress
from runners.launch.launcher import Launcher

# By process id. The basic launcher runs its jobs in the driver, whose parents are warm already.
_drivers_launcher: dict[int, Launcher] = {}


def run_multirun(line: CommandLine, jobs: Sequence[Work], launcher: Launcher) -> None:
    out, run_id = jobs[0].out, jobs[0].run_id
    folder = out / "hydra" / run_id
    folder.mkdir(parents=True)
    for number, work in enumerate(jobs):
        work.write(folder / f"job{number}.json")

    def task(_config: DictConfig) -> None:
        run_job(folder / f"job{HydraConfig.get().job.num}.json")

    arguments = ["-m", *line.overrides, *search_path(line), f"hydra.sweep.dir={quoted(str(folder))}"]
    try:
        try:
            with _as_hydra_application(arguments, launcher):
                hydra.main(str(CONF), "config", version_base="1.3")(task)()
        except Exception as error:  # the cells that it cost are reported as missing
            cause = " ".join(str(error).split())
            print(f"error: The launcher lost a job: {type(error).__name__}: {cause[:400]}", file=sys.stderr)
        # submitit gives up at the first job that is lost, while others still run or wait in the queue.
        slurm.wait_until_gone(slurm.submitted_from(folder))
        wait_for_jobs(out)
    except KeyboardInterrupt:
        stop_jobs(out, run_id)
        slurm.cancel(slurm.submitted_from(folder))
        raise


@contextmanager
def _as_hydra_application(arguments: list[str], launcher: Launcher) -> Iterator[None]:
    callers_arguments, sys.argv = sys.argv, ["matrix", *arguments]
    _drivers_launcher[os.getpid()] = launcher
    os.environ["HYDRA_FULL_ERROR"] = "1"  # else it prints a traceback and exits
    try:
        with own_hydra():
            yield
    finally:
        sys.argv = callers_arguments
        _drivers_launcher.clear()


def run_job(file: Path) -> None:
    if shared := _drivers_launcher.get(os.getpid()):
        _run_cells(Work.read(file), shared)
    elif os.environ.get("SUBMITIT_EXECUTOR") != "slurm":
        # A job that is interrupted still answers its launcher, and its cells stay missing.
        with suppress(KeyboardInterrupt), interruptible(), Launcher() as launcher:
            _run_cells(Work.read(file), launcher, follows_driver=True)
    elif os.environ.get("SLURM_PROCID", "0") == "0":
        # Slurm starts the job on each of its nodes. The first drives the others.
        _run_in_slurm(Work.read(file))


def _run_in_slurm(work: Work) -> None:
    """The job outlives the login shell that submitted it, and may be started more than once."""
    # On this signal submitit requeues the job. It comes before the time limit, or the end of a grace time.
    requeue = getattr(signal, "SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2"))
    while True:
        left = tuple(task for task in work.tasks if not has_verdicts(work.out, task.cell.id, work.run_id))
        # Slurm signals the ranks too. Their deaths must not become verdicts while submitit is busy.
        with stopping_first(signal.SIGTERM, requeue) as received, Launcher() as launcher:
            _run_cells(work.but(tasks=left), launcher)
        # A job that left on a mere warning could count as complete, and never be requeued.
        if not received or not slurm.was_only_warned():
            return


def _run_cells(work: Work, launcher: Launcher, follows_driver: bool = False) -> None:
    with work_in(work.out), live_progress(len(work.tasks)) as on_result:
        Schedule(work, launcher, on_result, follows_driver).run()
