"""`python -m proofs.gpu [PART ...] [key=value ...]`: what to run on a GPU, in parts that have a time limit.

report.md in the folder holds every part that has run so far, and is rewritten as each cell ends.
"""

import argparse
import functools
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from matrix.running.interrupts import exit_code_of, interruptible
from matrix.running.withdrawal import withdraw_typed_out
from proofs.gpu_report import Section, write_report
from runners.base.processes import die_with
from runners.errors import unknown

_SECONDS_TO_STOP = 20  # kept back from the limit, for a command to write its reports in
_POLL_SECONDS = 1


@dataclass(frozen=True)
class Step:
    name: str
    command: str
    share: int = 1  # of the time that its part has left, beside the steps after it


@dataclass(frozen=True)
class Part:
    steps: tuple[Step, ...]
    seconds: int = 540


_TWO_SCRIPTS = "sweep.include=[{backend:script_trainer,dtype:bf16},{backend:script_torch,layout:dp2_zero3}]"
_FIRST = "matrix +sweep=qwen2"
_WHOLE = {
    "first": _FIRST,
    "kernels": "matrix +sweep=kernels",
    "sharing": "matrix +sweep=sharing",
    "scripts": "matrix +sweep=trainers",
    "faults": "proofs.faults",
    "calibration": "matrix.calibrate --seeds=1",
}
_QUICK = (
    Step("quick-script", f"matrix {_TWO_SCRIPTS}", share=1),
    Step("quick-first", _FIRST, share=2),
    Step("quick-faults", "proofs.faults --quick", share=2),
)
PARTS = {
    "quick": Part(_QUICK, seconds=480),
    **{name: Part((Step(name, command),)) for name, command in _WHOLE.items()},
}
_STEP_NAMES = [step.name for part in PARTS.values() for step in part.steps]


def run_part(part: Part, folder: Path, overrides: Sequence[str], deadline: float) -> bool:
    """A step that overruns leaves the later ones their share of the time."""
    passes = []
    for number, step in enumerate(part.steps):
        fraction = step.share / sum(later.share for later in part.steps[number:])
        seconds = fraction * (deadline - _SECONDS_TO_STOP - time.time())
        passes.append(run_step(step, folder, overrides, seconds))
    return all(passes)


def run_step(step: Step, folder: Path, overrides: Sequence[str], seconds: float) -> bool:
    words = [*step.command.split(), f"out={folder / step.name}", *overrides]
    section = Section(step.name, folder, words)
    if seconds <= 0:
        section.finish("no time was left for it")
        write_report(folder, _STEP_NAMES)
        return False
    with section.log.open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", *words],
            stdout=log,
            stderr=subprocess.STDOUT,
            preexec_fn=functools.partial(die_with, os.getpid()),
        )
    outcome = "interrupted"
    try:
        if not _follow(process, section, seconds):
            outcome = "ran out of time"
        else:
            outcome = f"failed with exit code {process.returncode}" if process.returncode else "passed"
    finally:
        process.terminate()  # it then reports the cells that it has finished
        if not _follow(process, section, _SECONDS_TO_STOP - 2 * _POLL_SECONDS):
            process.kill()
            process.wait()
        section.finish(outcome, has_own_table=process.returncode >= 0)
        write_report(folder, _STEP_NAMES)
    return outcome == "passed"


def _follow(process: subprocess.Popen, section: Section, seconds: float) -> bool:
    """Keeps the report up to date, and returns whether the process ended in time."""
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
        if section.update():
            write_report(section.folder, _STEP_NAMES)
    return process.poll() is not None


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m proofs.gpu", description=__doc__.partition(": ")[2])
    choices = f"{', '.join(PARTS)}, or all for the others than quick"
    parser.add_argument("words", nargs="*", metavar="PART", help=f"of: {choices} (default: quick)")
    parser.add_argument("--folder", type=Path, default=Path("outputs", "gpu"))
    parser.add_argument("--limit", type=int, help="seconds for each part (default: 480 for quick, else 540)")
    parser.add_argument(
        "--started", type=float, help="the Unix time from which the first part's limit counts"
    )
    options = parser.parse_intermixed_args(arguments)
    overrides = [word for word in options.words if "=" in word]
    names = [word for word in options.words if word not in overrides] or ["quick"]
    for name in set(names) - {*PARTS, "all"}:
        parser.error(str(unknown("part", name, [*PARTS, "all"])))
    if any(word.startswith("out=") for word in overrides):
        parser.error("each part has a folder of its own, so give --folder in place of out=")
    if not any(word.startswith("device=") for word in overrides):
        overrides.append("device=cuda")
    parts = [PARTS[each] for name in names for each in (_WHOLE if name == "all" else [name])]
    options.folder.mkdir(parents=True, exist_ok=True)
    for step in (step for part in parts for step in part.steps):  # a run that is killed leaves no older pass
        Section.path_of(options.folder, step.name).unlink(missing_ok=True)
        withdraw_typed_out([f"out={options.folder / step.name}"])
    write_report(options.folder, _STEP_NAMES)
    started, passes = options.started or time.time(), []
    with interruptible():
        for part in parts:
            limit = part.seconds if options.limit is None else options.limit
            passes.append(run_part(part, options.folder, overrides, started + limit))
            started = time.time()
    print(f"Report: {options.folder / 'report.md'}")
    return int(not all(passes))


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: main(sys.argv[1:])))
