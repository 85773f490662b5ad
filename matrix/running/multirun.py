"""Has one of Hydra's launchers run the planned jobs, and waits until all have ended.

Hydra only carries each job's number to where it runs. The job's cells wait for it in a private file.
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

from matrix.config.command_line.argv import CommandLine, quoted
from matrix.config.command_line.compose import own_hydra, search_path
from matrix.config.files.paths import CONF
from matrix.running import slurm
from matrix.running.interrupts import HungUp, interruptible, stopping_first
from matrix.running.locks import stop_jobs, wait_for_jobs, work_in
from matrix.running.out import has_verdicts
from matrix.running.schedule import Scheduler
from matrix.running.work import Assignment
from reports.formats.terminal import live_progress
from runners.launch.launcher import Launcher
from runners.privacy.private import keep, private_folder, release
from runners.privacy.published.logs import copying_logs
from runners.privacy.published.results import shown_id
from runners.privacy.redactor import Redactor, redact_message
from runners.privacy.secrets.declared import set_declared
from runners.privacy.secrets.values import command_values

# Hydra's basic launcher runs jobs in the driver's process, where they can reuse its warm parents. The key is
# the process id, so that a job in any other process starts parents of its own.
_drivers_launcher: dict[int, Launcher] = {}


def run_multirun(line: CommandLine, jobs: Sequence[Assignment], launcher: Launcher) -> None:
    public = jobs[0].out / "hydra" / jobs[0].run_id
    with private_folder() as folder:
        keep(folder, public)  # jobs in Slurm's queue outlive a driver that is killed
        try:
            with copying_logs(folder, public, Redactor(command_values(public=""))):
                _launch(line, jobs, launcher, folder)
        finally:
            if not slurm.queued(folder):
                release(folder)


def _launch(line: CommandLine, jobs: Sequence[Assignment], launcher: Launcher, folder: Path) -> None:
    out = jobs[0].out
    for number, work in enumerate(jobs):
        work.write(folder / f"job{number}.json")

    def task(_config: DictConfig) -> None:
        run_job(folder / f"job{HydraConfig.get().job.num}.json")

    arguments = ["-m", *line.overrides, *search_path(line), f"hydra.sweep.dir={quoted(str(folder))}"]
    try:
        try:
            with _as_hydra_application(arguments, launcher):
                hydra.main(str(CONF), "config", version_base="1.3")(task)()
        except Exception as error:  # the lost job's cells are reported as missing
            cause = " ".join(redact_message(str(error)).split())
            print(f"error: The launcher lost a job: {type(error).__name__}: {cause[:400]}", file=sys.stderr)
        # submitit gives up at the first job that is lost, while others still run or wait in the queue.
        slurm.wait_until_gone(folder)
        wait_for_jobs(out)
    except KeyboardInterrupt as interrupt:
        # Nobody asked to stop if the login shell is merely gone, so jobs keep their place in Slurm's queue.
        if isinstance(interrupt, HungUp) and slurm.queued(folder):
            raise
        stop_jobs(out, jobs[0].run_id)
        slurm.cancel(folder)
        raise


@contextmanager
def _as_hydra_application(arguments: list[str], launcher: Launcher) -> Iterator[None]:
    callers_arguments = sys.argv
    sys.argv = ["matrix", *arguments]
    _drivers_launcher[os.getpid()] = launcher
    os.environ["HYDRA_FULL_ERROR"] = "1"  # otherwise `hydra.main` prints a job's exception and exits
    try:
        with own_hydra():
            yield
    finally:
        sys.argv = callers_arguments
        _drivers_launcher.clear()


def run_job(file: Path) -> None:
    if shared := _drivers_launcher.get(os.getpid()):
        _run_cells(Assignment.read(file), shared)
    elif os.environ.get("SUBMITIT_EXECUTOR") != "slurm":
        # An interrupted job returns normally to Hydra's launcher, and its unfinished cells stay `missing`.
        with suppress(KeyboardInterrupt), interruptible(), Launcher() as launcher:
            _run_cells(Assignment.read(file), launcher, follows_driver=True)
    elif os.environ.get("SLURM_PROCID", "0") == "0":
        # Slurm starts this function on each of the job's nodes. Only the first runs the cells, and it starts
        # ranks on the others.
        _run_in_slurm(Assignment.read(file))


def _run_in_slurm(work: Assignment) -> None:
    """Runs the cells that have no verdict yet, since Slurm may start a requeued job more than once.

    The job goes on if the driver is gone, because it may outlive the login shell that submitted it.
    """
    # submitit requeues the job on this signal, which Slurm sends shortly before the time limit or the end of
    # a preemption's grace time.
    requeue = getattr(signal, "SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2"))
    while True:
        left = [task for task in work.tasks if not has_verdicts(work.out, shown_id(task.cell), work.run_id)]
        # Slurm signals the ranks too. The cells are stopped before submitit's handler runs, so that the
        # ranks' deaths are not recorded as errors in the meantime.
        with stopping_first(signal.SIGTERM, requeue) as received, Launcher() as launcher:
            _run_cells(work.but(tasks=tuple(left)), launcher)
        # If the signal only warned of a preemption, keep working. Slurm could count a job that exits now as
        # complete, and never requeue it.
        if not received or not slurm.was_only_warned():
            return


def _run_cells(work: Assignment, launcher: Launcher, follows_driver: bool = False) -> None:
    set_declared(work.declared)
    with work_in(work.out), live_progress(len(work.tasks)) as on_result:
        Scheduler(work, launcher, on_result, follows_driver).run()
