"""`python -m proofs.kills`: kills a process, drops the terminal or fills the disk at random, then resumes."""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from proofs.disturbances import DISTURBANCES, Run

Verdicts = dict[tuple[str, str], str]
_IN_NAMESPACE = "KILLS_HAS_MOUNT_NAMESPACE"


def results_in(out: Path) -> dict[str, dict]:
    return {path.parent.name: json.loads(path.read_text()) for path in out.glob("cells/*/result.json")}


def verdicts_in(out: Path) -> Verdicts:
    return {
        (cell, each["check"]): each["status"]
        for cell, result in results_in(out).items()
        for each in result["checks"]
    }


def finished_in(out: Path) -> dict[str, float]:
    """A cell's seconds tell its result from that of a second run."""
    return {
        cell: result["seconds"]
        for cell, result in results_in(out).items()
        if all(check["status"] in ("pass", "fail") for check in result["checks"])
    }


class Trials:
    """One disturbance of each kind hits the same folder, so most hit a run that resumes another."""

    def __init__(self, disk: Path) -> None:
        self.disk, self.out = disk, disk / "undisturbed"
        Run(disk, self.out).wait()  # fills the cache
        self.expected = verdicts_in(self.out)
        assert set(self.expected.values()) == {"pass", "fail"}, self.expected
        self.take_new_folder()
        start, run = time.monotonic(), Run(disk, self.out)
        run.wait_for_first_rank()
        self.starting = time.monotonic() - start
        run.wait()
        self.seconds_a_cell = (time.monotonic() - start - self.starting) / len(results_in(self.out))
        self.take_new_folder()

    def take_new_folder(self) -> None:
        shutil.rmtree(self.out, ignore_errors=True)
        self.out = self.disk / uuid.uuid4().hex

    def disturb(self, kind: str, rng: random.Random) -> list[str]:
        """Returns the problems. A run that ends before it is disturbed is no trial, and is made again."""
        problems: list[str] = []
        while True:
            finished = self._leave_work(rng)
            run = Run(self.disk, self.out)
            if rng.random() < 0.2:
                time.sleep(rng.uniform(0, self.starting))
            else:
                run.wait_for_first_rank()
                time.sleep(rng.uniform(0, 0.7 * self.seconds_a_cell * (4 - len(finished))))
            finished |= finished_in(self.out)
            owes_reports = kind == "SIGHUP" and run.has_started_a_rank
            was_hit = DISTURBANCES[kind](run, rng)
            problems += self._problems(run, finished, owes_reports)
            if was_hit:
                return problems

    def resume(self) -> list[str]:
        finished, run = finished_in(self.out), Run(self.disk, self.out)
        problems = list(self._problems(run, finished, owes_reports=True))
        if run.wait() != 1 or verdicts_in(self.out) != self.expected:
            problems.append(f"the resumed run exits {run.wait()} with {verdicts_in(self.out)}")
        self.take_new_folder()
        return problems

    def _leave_work(self, rng: random.Random) -> dict[str, float]:
        """Leaves at least two cells to run, and now and then their reference to build."""
        finished = sorted(finished_in(self.out))
        for cell in rng.sample(finished, max(0, len(finished) - 2)):
            shutil.rmtree(self.out / "cells" / cell)
        for entry in self.disk.glob("matrix/reference-*/") if rng.random() < 0.25 else ():
            shutil.rmtree(entry)
        return finished_in(self.out)

    def _problems(self, run: Run, finished: dict[str, float], owes_reports: bool) -> Iterator[str]:
        report = self.out / "parity.md"
        if run.wait() == 0 or (report.exists() and "PASS" in report.read_text().partition("\n")[0]):
            yield "the run passed, with a faulty backend in it"
        if owes_reports and not report.exists():
            yield "it left no reports"
        if b"Traceback" in run.output and b'cli.py", line' in run.output:
            yield f"the driver crashed: {run.output[-1500:].decode(errors='replace')}"
        if survivors := run.survivors():
            yield f"processes stayed: {survivors}"
        for key, status in verdicts_in(self.out).items():
            if status in ("pass", "fail") and status != self.expected[key]:
                yield f"{key} is wrongly {status}"
        for cell, _ in finished.items() - finished_in(self.out).items():
            yield f"the finished result of {cell} was lost"


def run_trials(disk: Path, num_trials: int, seed: int) -> int:
    trials, kinds, num_bad = Trials(disk), list(DISTURBANCES), 0
    for trial in range(num_trials):
        kind = kinds[trial % len(kinds)]
        problems = trials.disturb(kind, random.Random(f"{seed} {trial}"))
        num_finished = len(finished_in(trials.out))
        if kind == kinds[-1] or trial == num_trials - 1:
            problems += trials.resume()
        num_bad += bool(problems)
        print(f"trial {trial}: {kind} left {num_finished} cells: {'; '.join(problems) or 'ok'}", flush=True)
    print(f"{num_trials - num_bad} of {num_trials} trials lost nothing.")
    return int(num_bad > 0)


def main() -> int:
    parser = argparse.ArgumentParser("python -m proofs.kills", description=__doc__.partition(": ")[2])
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if _IN_NAMESPACE not in os.environ:
        # In a mount namespace of its own, any user can have a small disk that nobody else sees.
        command = ["unshare", "--map-root-user", "--mount", *sys.orig_argv]
        os.execvpe(command[0], command, {**os.environ, _IN_NAMESPACE: "1"})
    with tempfile.TemporaryDirectory(prefix="matrix-") as disk:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512m", "tmpfs", disk], check=True)
        try:
            return run_trials(Path(disk), options.trials, options.seed)
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)


if __name__ == "__main__":
    sys.exit(main())
