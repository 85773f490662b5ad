"""The files through which a run's driver and its jobs share a results folder, on any machine."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runners.errors import UsageError

_DRIVER_LOCK = ".lock"
_JOBS_LOCK = ".jobs.lock"


@contextmanager
def claim(out: Path) -> Iterator[None]:
    """Locks the folder for the driver. It is refused while jobs of a driver that died still run there."""
    out.mkdir(parents=True, exist_ok=True)
    with (out / _DRIVER_LOCK).open("a+") as driver:
        try:
            fcntl.flock(driver, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with (out / _JOBS_LOCK).open("a+") as jobs:
                fcntl.flock(jobs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"Another run is writing to {out}. Wait for it, or choose another out=."
            ) from None
        yield


@contextmanager
def work_in(out: Path) -> Iterator[None]:
    """Marks the folder as in use by a job. Any number of jobs may hold it."""
    with (out / _JOBS_LOCK).open("a+") as jobs:
        fcntl.flock(jobs, fcntl.LOCK_SH)
        yield


def wait_for_jobs(out: Path) -> None:
    with (out / _JOBS_LOCK).open("a+") as jobs:
        fcntl.flock(jobs, fcntl.LOCK_EX)


def has_driver(out: Path) -> bool:
    with (out / _DRIVER_LOCK).open("a+") as driver:
        try:
            fcntl.flock(driver, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def stop_jobs(out: Path, run_id: str) -> None:
    """Asks the run's jobs to stop. A file is used, since it reaches them on any machine."""
    (out / f".stop-{run_id}").touch()


def is_stopped(out: Path, run_id: str) -> bool:
    return (out / f".stop-{run_id}").exists()
