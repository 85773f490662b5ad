"""Has one of Hydra's launchers run the planned jobs, and waits until all have ended.

Hydra only carries each job's number to where it runs. The job's cells wait for it in a file.
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from matrix.argv import CommandLine, quoted
from matrix.compose import own_hydra, search_path
from matrix.interrupts import interruptible
from matrix.out import stop_jobs, wait_for_jobs, work_in
from matrix.paths import CONF
from matrix.schedule import Schedule, Work
from reports.progress import live_progress
from runners.launch.launcher import Launcher

_POLL_SECONDS = 2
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
        while _queued_in_slurm(folder):
            time.sleep(_POLL_SECONDS)
        wait_for_jobs(out)
    except KeyboardInterrupt:
        stop_jobs(out, run_id)
        if queued := _queued_in_slurm(folder):
            subprocess.run(["scancel", *queued], check=False)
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


def _queued_in_slurm(folder: Path) -> list[str]:
    scripts = folder.glob(".submitit/*/*_submission.sh")
    if not (ours := {script.parent.name.partition("_")[0] for script in scripts}) or not shutil.which(
        "squeue"
    ):
        return []
    listing = subprocess.run(["squeue", "--me", "--noheader", "--format=%F"], capture_output=True, text=True)
    return sorted(ours & set(listing.stdout.split()))


def run_job(file: Path) -> None:
    shared = _drivers_launcher.get(os.getpid())
    in_own_slurm_job = not shared and os.environ.get("SUBMITIT_EXECUTOR") == "slurm"
    if in_own_slurm_job and os.environ.get("SLURM_PROCID", "0") != "0":
        return  # Slurm starts the job on each of its nodes. The first drives the others.
    work = Work.read(file)
    with (
        work_in(work.out),
        # A job that is cancelled still answers its launcher, and its cells stay missing.
        nullcontext() if shared else suppress(KeyboardInterrupt),
        nullcontext() if shared else interruptible(),
        nullcontext(shared) if shared else Launcher() as launcher,
        live_progress(len(work.tasks)) as on_result,
    ):
        # A job in Slurm outlives the login shell that submitted it. Any other ends with its driver.
        Schedule(work, launcher, on_result, follows_driver=not (shared or in_own_slurm_job)).run()
