"""Runs a command as a user does, and watches its time and memory."""

import csv
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from huggingface_hub.constants import HF_HOME

_POLL_SECONDS = 0.1
# An installed package has its bytecode.
_USUAL = {"CUDA_VISIBLE_DEVICES": "", "PYTHONDONTWRITEBYTECODE": ""}

Watch = Callable[[psutil.Process], None]


@dataclass(frozen=True)
class Figure:
    text: str
    is_met: bool


@dataclass(frozen=True)
class Sweep:
    seconds: float
    out: Path

    @property
    def rows(self) -> list[dict[str, str]]:
        with (self.out / "parity.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    @property
    def cells_run(self) -> list[dict[str, str]]:
        return list({row["cell"]: row for row in self.rows if row["device"]}.values())


def time_python(arguments: Sequence[object], watch: Watch | None = None, **env: object) -> float:
    """A command that fails has no time worth giving."""
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = psutil.Popen(
            [sys.executable, *map(str, arguments)],
            env={**os.environ, **_USUAL, **{key: str(item) for key, item in env.items()}},
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        while watch and process.poll() is None:
            with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                watch(process)
            time.sleep(_POLL_SECONDS)
        if process.wait():
            log.seek(0)
            sys.exit(f"{log.read()[-3000:]}\nThis failed: python {' '.join(map(str, arguments))}")
        return time.perf_counter() - start


def time_sweep(scratch: Path, *arguments: object, watch: Watch | None = None, cache: str = "") -> Sweep:
    """With a cold cache, unless one is named. No download is timed twice."""
    out = Path(tempfile.mkdtemp(dir=scratch))
    command = "-m", "matrix", *arguments, f"out={out}"
    env = {"XDG_CACHE_HOME": scratch / (cache or out / "cache"), "HF_HOME": HF_HOME}
    return Sweep(time_python(command, watch, **env), out)


def time_edits(
    scratch: Path, arguments: Sequence[object], edit: Callable[[], None], cache: str, count: int
) -> list[float]:
    """Under `watch=true`, the seconds from each edit to its reports."""
    command = [
        sys.executable,
        "-m",
        "matrix",
        *map(str, arguments),
        f"out={scratch / 'watched'}",
        "watch=true",
    ]
    env = {**os.environ, **_USUAL, "XDG_CACHE_HOME": str(scratch / cache)}
    times = []
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        assert run.stdout
        for number in range(count + 1):
            start = time.perf_counter()
            shown = list(itertools.takewhile(lambda line: not line.startswith("Watching"), run.stdout))
            times.append(time.perf_counter() - start)
            if not any(line.startswith("PASS") for line in shown):
                run.terminate()
                sys.exit("".join(shown))
            time.sleep(1)
            if number < count:
                edit()
        run.terminate()
    return times[1:]
