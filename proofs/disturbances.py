"""A run of a small sweep on a terminal of its own, and the things that can happen to it."""

import os
import random
import select
import shutil
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

# One backend is faulty, so that there is a check that could pass wrongly.
_SWEEP = "--config-dir", str(Path(__file__).parent / "conf"), "backend=hf,mean_of_means", "layout=single,dp2"
_CHECKS = "checks=[weights,logits,loss,grads]"


class Run:
    """Its results, its cache and its temporary files are all on `disk`, as on a laptop."""

    def __init__(self, disk: Path, out: Path) -> None:
        self.disk, self.out, self.output = disk, out, b""
        self._mark, self._start, self._hangs_up = uuid.uuid4().hex, time.time(), threading.Event()
        master, slave = os.openpty()
        self.driver = psutil.Popen(
            [
                "setsid",
                "--ctty",
                sys.executable,
                "-m",
                "matrix",
                *_SWEEP,
                _CHECKS,
                f"out={out}",
                "resume=true",
            ],
            env={**os.environ, "KILL_TRIAL": self._mark, "XDG_CACHE_HOME": str(disk), "TMPDIR": str(disk)},
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
        )
        os.close(slave)
        self._terminal = threading.Thread(target=self._read_terminal, args=[master], daemon=True)
        self._terminal.start()

    def _read_terminal(self, master: int) -> None:
        with suppress(OSError):  # every writer has gone
            while not self._hangs_up.is_set():
                if select.select([master], [], [], 0.02)[0]:
                    self.output += os.read(master, 1 << 16)
        self._hangs_up.wait()
        os.close(master)

    def hang_up(self) -> None:
        """The kernel then sends SIGHUP, and fails every write to the terminal."""
        self._hangs_up.set()
        self._terminal.join()

    def wait(self) -> int:
        code = self.driver.wait(timeout=600)
        time.sleep(0.05)  # for its last words
        self.hang_up()
        return code

    @property
    def is_running(self) -> bool:
        return self.driver.poll() is None

    @property
    def has_started_a_rank(self) -> bool:
        with suppress(FileNotFoundError):
            return any(log.stat().st_mtime > self._start for log in self.out.glob("cells/*/rank0.log"))
        return False

    def wait_for_first_rank(self) -> None:
        while self.is_running and not self.has_started_a_rank:
            time.sleep(0.02)

    def ranks(self) -> list[psutil.Process]:
        jobs = [job for parent in self.driver.children() for job in parent.children()]
        return [job for job in jobs if any("/rank" in file.path for file in job.open_files())]

    def survivors(self) -> list[int]:
        """A parent that is still importing notices only afterwards that its driver has gone."""
        deadline = time.monotonic() + 60
        while True:
            marked = [
                process.pid
                for process in psutil.process_iter(["environ"])
                if (process.info["environ"] or {}).get("KILL_TRIAL") == self._mark
            ]
            if not marked or time.monotonic() > deadline:
                return marked
            time.sleep(0.1)


def _kill_one(run: Run, rng: random.Random, find: Callable[[], list[psutil.Process]]) -> bool:
    while run.is_running:
        with suppress(psutil.NoSuchProcess):
            if found := find():
                rng.choice(found).kill()
                return True
        time.sleep(0.005)
    return False


def _hang_up(run: Run, _rng: random.Random) -> bool:
    was_running = run.is_running
    run.hang_up()
    return was_running


def _fill_disk(run: Run, rng: random.Random) -> bool:
    """For a moment, or until the run ends. The room that the run frees meanwhile is taken too."""
    was_running, filler = run.is_running, run.disk / "filler"
    deadline = time.monotonic() + rng.choice([rng.uniform(0.1, 2), 600])
    with filler.open("wb") as file:
        while run.is_running and time.monotonic() < deadline:
            with suppress(OSError):
                os.posix_fallocate(file.fileno(), filler.stat().st_size, shutil.disk_usage(run.disk).free)
            time.sleep(0.01)
    filler.unlink()
    return was_running


# Each returns whether the run was still there.
DISTURBANCES: dict[str, Callable[[Run, random.Random], bool]] = {
    "SIGKILL of the driver": lambda run, rng: _kill_one(run, rng, lambda: [run.driver]),
    "SIGHUP": _hang_up,
    "a full disk": _fill_disk,
    "SIGKILL of a parent": lambda run, rng: _kill_one(run, rng, run.driver.children),
    "SIGKILL of a rank": lambda run, rng: _kill_one(run, rng, run.ranks),
}
