"""`python -m proofs.kills`: kills a rank, a warm parent or the driver at random moments, then resumes."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

VICTIMS = ("rank", "parent", "driver")
# One backend is faulty, so that there is a check that could pass wrongly.
_SWEEP = "--config-dir", str(Path(__file__).parent / "conf"), "backend=hf,mean_of_means", "layout=single,dp2"
_CHECKS = "checks=[weights,logits,loss,grads]"
Verdicts = dict[tuple[str, str], str]


class Run:
    def __init__(self, out: Path, *overrides: str) -> None:
        self.out, self._mark = out, uuid.uuid4().hex
        self.driver = psutil.Popen(
            [sys.executable, "-m", "matrix", *_SWEEP, _CHECKS, f"out={out}", *overrides],
            env={**os.environ, "KILL_TRIAL": self._mark},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def wait_for_first_rank(self) -> None:
        while self.driver.poll() is None and not any(self.out.glob("cells/*/rank0.log")):
            time.sleep(0.01)

    def processes(self, kind: str) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            if kind == "driver":
                return [self.driver]
            if kind == "parent":
                return self.driver.children()
            jobs = [job for parent in self.driver.children() for job in parent.children()]
            return [job for job in jobs if any("/rank" in file.path for file in job.open_files())]
        return []

    def survivors(self) -> list[int]:
        """A parent that is still importing notices only afterwards that its driver has gone."""
        deadline = time.monotonic() + 30
        while True:
            marked = [
                process.pid
                for process in psutil.process_iter(["environ"])
                if (process.info["environ"] or {}).get("KILL_TRIAL") == self._mark
            ]
            if not marked or time.monotonic() > deadline:
                return marked
            time.sleep(0.1)


def results_in(out: Path) -> dict[str, dict]:
    return {path.parent.name: json.loads(path.read_text()) for path in out.glob("cells/*/result.json")}


def verdicts_in(out: Path) -> Verdicts:
    return {
        (cell, each["check"]): each["status"]
        for cell, result in results_in(out).items()
        for each in result["checks"]
    }


def undisturbed(out: Path) -> tuple[Verdicts, float, float]:
    """Its verdicts, the seconds until its first rank starts, and those from then to its end."""
    Run(out).driver.wait()  # fills the cache
    start, run = time.monotonic(), Run(out.with_name("timed"))
    run.wait_for_first_rank()
    first_rank = time.monotonic()
    run.driver.wait()
    return verdicts_in(out), first_rank - start, time.monotonic() - first_rank


def disturb(run: Run, victim: str, rng: random.Random, starting: float, running: float) -> bool:
    """Whether the victim was still there to be killed."""
    if rng.random() < 0.2:
        time.sleep(rng.uniform(0, starting))
    else:
        run.wait_for_first_rank()
        time.sleep(rng.uniform(0, 0.6 * running))
    while run.driver.poll() is None:
        if found := run.processes(victim):
            with suppress(psutil.NoSuchProcess):
                rng.choice(found).kill()
                return True
        time.sleep(0.005)
    return False


def problems_after(run: Run, expected: Verdicts) -> Iterator[str]:
    before = results_in(run.out)
    run.driver.wait()
    if survivors := run.survivors():
        yield f"processes stayed: {survivors}"
    for key, status in verdicts_in(run.out).items():
        if status in ("pass", "fail") and status != expected[key]:
            yield f"{key} is wrongly {status}"
    if (code := Run(run.out, "resume=true").driver.wait()) != 1 or verdicts_in(run.out) != expected:
        yield f"the resumed run exits {code} with {verdicts_in(run.out)}"
    after = results_in(run.out)
    for cell, result in before.items():
        is_finished = all(check["status"] in ("pass", "fail") for check in result["checks"])
        if is_finished and after.get(cell, {}).get("seconds") != result["seconds"]:
            yield f"the finished result of {cell} was lost"


def main() -> int:
    parser = argparse.ArgumentParser("python -m proofs.kills", description=__doc__.partition(": ")[2])
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    num_bad = 0
    with tempfile.TemporaryDirectory(prefix="matrix-") as scratch:
        expected, *seconds = undisturbed(Path(scratch, "undisturbed"))
        assert set(expected.values()) == {"pass", "fail"}, expected
        for trial in range(options.trials):
            victim, rng = VICTIMS[trial % len(VICTIMS)], random.Random(f"{options.seed} {trial}")
            while not disturb(run := Run(Path(scratch, uuid.uuid4().hex)), victim, rng, *seconds):
                print(f"trial {trial}: the run ended first; again", flush=True)
            num_finished = len(results_in(run.out))
            problems = list(problems_after(run, expected))
            num_bad += bool(problems)
            print(
                f"trial {trial}: {victim} killed after {num_finished} cells: {'; '.join(problems) or 'ok'}",
                flush=True,
            )
    print(f"{options.trials - num_bad} of {options.trials} trials lost nothing.")
    return int(num_bad > 0)


if __name__ == "__main__":
    sys.exit(main())
