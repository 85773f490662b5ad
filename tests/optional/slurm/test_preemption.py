"""A job that Slurm takes off its node starts again, and keeps its finished cells."""

import csv
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.slurm
ONE_AT_A_TIME = "checks=[logits]", "jobs=1"
PRESET = "-m", "hydra/launcher=slurm", "hydra.launcher.gpus_per_node=null", "hydra.launcher.cpus_per_task=2"


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout.split()


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, slurm("squeue")
        time.sleep(0.3)


def read_seconds(out):
    return {file.parent.name: json.loads(file.read_text())["seconds"] for file in out.rglob("result.json")}


def preempt():
    slurm("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")


def warn_of_time_limit():
    slurm("scancel", "--signal=USR2", "--name=matrix")


def take_off_node(how, gate, out):
    """Once the second cell waits at the gate. Gives the seconds of the first, which a rerun would change."""
    wait_until(gate.with_suffix(".reached").exists)
    finished = read_seconds(out)
    assert len(finished) == 1
    (job,) = slurm("squeue", "--noheader", "--name=matrix", "--format=%A")
    how()
    wait_until(lambda: {"Restarts=1", "JobState=COMPLETED"} & set(slurm("scontrol", "show", "job", job)))
    assert "Restarts=1" in slurm("scontrol", "show", "job", job)
    gate.touch()
    return finished


@pytest.fixture
def gate(tmp_path):
    yield tmp_path / "gate"
    slurm("scancel", "--name=matrix")


@pytest.mark.parametrize(
    ("partition", "how"), [("all", preempt), ("graceful", preempt), ("all", warn_of_time_limit)]
)
def test_a_job_of_a_multirun(run_planted, gate, tmp_path, partition, how):
    out = tmp_path / "out"
    options = [f"hydra.launcher.{key}" for key in ("mem_gb=4", f"partition={partition}")]
    arguments = ["backend=[hf,waits] layout=dp2"], *PRESET, *options, *ONE_AT_A_TIME
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_planted, *arguments, out=out, env={"GATE": str(gate)})
        try:
            finished = take_off_node(how, gate, out)
        finally:
            gate.touch()
    run = running.result()
    assert (run.code, [row["status"] for row in run.rows]) == (0, ["pass", "pass"]), run.stderr
    assert finished.items() < read_seconds(out).items()


def submit_nightly(out, gate, shards):
    cells = "--config-dir", "tests/support/conf", "backend=hf,waits", "layout=dp2", *ONE_AT_A_TIME
    sizes = {"SHARDS": str(shards), "CPUS": "2", "MEMORY": "4G", "GPUS": "0"}
    env = {**os.environ, **sizes, "PYTHON": sys.executable, "GATE": str(gate)}
    return subprocess.check_output(["examples/nightly.sh", out, *cells], cwd=ROOT, env=env, text=True).split()


def merged_statuses(out, merge):
    wait_until(lambda: merge not in slurm("squeue", "--format=%A"))
    with (out / "all" / "parity.csv").open(newline="") as file:
        return [row["status"] for row in csv.DictReader(file)]


def test_a_shard_of_the_nightly_recipe(gate, tmp_path):
    out = tmp_path / "last night"
    shards, merge = submit_nightly(out, gate, shards=1)
    assert {"CPUs/Task=2", "MinMemoryNode=4G"} <= set(slurm("scontrol", "show", "job", shards))
    finished = take_off_node(preempt, gate, out)
    assert merged_statuses(out, merge) == ["pass", "pass"]
    assert finished.items() < read_seconds(out / "all").items()


def test_a_cancelled_shard_of_the_nightly_recipe_is_missing(gate, tmp_path):
    out = tmp_path / "out"
    shards, merge = submit_nightly(out, gate, shards=2)
    wait_until(lambda: gate.with_suffix(".reached").exists() and read_seconds(out))
    slurm("scancel", f"{shards}_1")
    assert merged_statuses(out, merge) == ["pass", "missing"]
    assert "ExitCode=1:0" in slurm("scontrol", "show", "job", merge)
