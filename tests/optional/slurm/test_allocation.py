"""Inside a job: its memory, a container without Slurm's commands, and what listens."""

import csv
import os
import shlex
import subprocess
import sys
import time

import psutil
import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.slurm
MATRIX = sys.executable, "-m", "matrix", "backend=hf", "checks=[logits]"


def run(*command):
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


def run_as_job(log, requests, command):
    run("sbatch", "--wait", f"--output={log}", *requests, "--wrap", shlex.join(command))
    return log.read_text()


def read_rows(out):
    with (out / "parity.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("memory", ["--mem=600M", "--mem-per-cpu=300M"])
def test_free_memory_is_what_is_left_of_the_request(memory, tmp_path):
    code = "from runners.launch.machine.memory import *; "
    code += "held = b'x' * (100 << 20); print(available_memory() >> 20)"
    log = run_as_job(tmp_path / "log", ["--cpus-per-task=2", memory], [sys.executable, "-c", code])
    assert 400 < int(log) < 500


def test_a_cell_beyond_the_request_is_unjudged(tmp_path):
    log = run_as_job(tmp_path / "log", ["--mem=700M"], [*MATRIX, "layout=dp4", f"out={tmp_path}"])
    (row,) = read_rows(tmp_path)
    assert row["status"] == "unjudged", log
    assert "GiB of memory" in row["reason"]


@pytest.mark.parametrize(
    ("container", "cause"),
    [
        ("PATH=/nowhere", "PATH has no srun or scontrol or sinfo"),
        ("SLURM_CONF=/dev/null", "scontrol could not name the first"),
    ],
)
def test_without_slurms_commands_only_the_spanning_cell_is_lost(tmp_path, container, cause):
    allocation = "salloc", "--nodes=2", "--exclusive", "env", "SLURM_CPUS_ON_NODE=2", container
    done = run(*allocation, *MATRIX, "layout=dp2,dp3", f"out={tmp_path}")
    small, spanning = read_rows(tmp_path)
    assert small["status"] == "pass"
    assert spanning["status"] in ("error", "skip")
    assert cause in spanning["reason"]
    assert "max_ranks=" in spanning["reason"]
    assert "Traceback" not in done.stderr


def test_the_advice_for_a_job_of_two_ranks_works_and_listens_on_loopback(run_planted, tmp_path):
    """It needs no Slurm, only the private network that comes with it."""
    gate = tmp_path / "gate"
    gate.touch()
    dumped = run_planted(
        ["backend=waits layout=dp2"], "checks=[logits]", "dump=true", env={"GATE": str(gate)}
    )
    (spec,) = dumped.out.glob("cells/*/work/ranks.json")
    advice = run(sys.executable, "-m", "runners.worker", spec).stderr.partition("with: python ")[2]
    gate = tmp_path / "second"
    torchrun = psutil.Popen(
        [sys.executable, *advice.split()], cwd=ROOT, env={**os.environ, "GATE": str(gate)}
    )
    try:
        while torchrun.poll() is None and not gate.with_suffix(".reached").exists():
            time.sleep(0.1)
        sockets = [each for process in (torchrun, *torchrun.children()) for each in process.net_connections()]
    finally:
        gate.touch()
    assert torchrun.wait(120) == 0
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
