"""Under a real Slurm. `make test-slurm` starts one and runs these."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.slurm
SLURM = "-m", "hydra/launcher=submitit_slurm", "hydra.launcher.cpus_per_task=2"
SHARDS = "shards=2", "shard=range(2)"
CELLS = ["backend=megatron layout=[pp2,tp2_pp2]", "backend=[hf,nudged]"]


def verdicts(run):
    return [
        (row["cell"], row["check"], row["status"], row["status"] == "fail" and row["where"])
        for row in run.rows
    ]


def test_one_process_joblib_and_slurm_agree_and_a_cell_spans_both_nodes(run_planted):
    alone = run_planted(CELLS)
    joblib = run_planted(CELLS, "-m", *SHARDS, "hydra/launcher=joblib")
    slurm = run_planted(CELLS, *SLURM, *SHARDS, "hydra.launcher.nodes=2")
    assert {row["status"] for row in alone.rows} == {"pass", "fail", "unsupported"}
    assert verdicts(slurm) == verdicts(joblib) == verdicts(alone), slurm.stdout + slurm.stderr
    assert alone.code == joblib.code == slurm.code == 1
    folder = slurm.out / "cells" / slurm.row("logits", layout="tp2_pp2")["cell"]
    first_lines = [(folder / f"rank{rank}.log").read_text().partition("\n")[0] for rank in range(4)]
    assert first_lines == ["matrix: node node1"] * 2 + ["matrix: node node2"] * 2


def test_a_failure_on_the_second_node_is_recorded(run_planted):
    cells = ["backend=[crashes,killed,hangs] layout=dp3"]
    run = run_planted(
        cells,
        *SLURM,
        "hydra.launcher.nodes=2",
        "checks=[logits]",
        "timeout=45",
        "jobs=1",
        env={"PLANTED_RANK": "2"},
    )
    assert run.code == 1
    assert "rank 2: ValueError: planted crash" in run.row("logits", backend="crashes")["reason"]
    assert "rank 2: killed by SIGKILL" in run.row("logits", backend="killed")["reason"]
    hung = run.row("logits", backend="hangs")
    assert hung["status"] == "timeout"
    assert "in hang_on_one_rank" in (run.out / "cells" / hung["cell"] / "rank2.log").read_text()


def test_a_cancelled_job_leaves_missing_rows_and_resume_completes_only_those(run_planted, tmp_path):
    # The preset, with its requests cut to what these nodes have.
    preset = (
        "-m",
        "hydra/launcher=slurm",
        *(f"hydra.launcher.{key}" for key in ("gpus_per_node=null", "cpus_per_task=2", "mem_gb=4")),
    )
    arguments = ["backend=[hf,waits] layout=dp2"], *preset, *SHARDS, "checks=[logits]"
    gate, out = tmp_path / "gate", tmp_path / "out"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_planted, *arguments, out=out, env={"GATE": str(gate)})
        while not running.done() and not (
            any(out.glob("cells/*-hf-*/result.json")) and gate.with_suffix(".reached").exists()
        ):
            time.sleep(0.2)
        subprocess.run(["scancel", "--name=matrix"], check=True)
    cancelled = running.result()
    assert cancelled.code == 1
    assert [row["status"] for row in cancelled.rows] == ["pass", "missing"]
    seconds = cancelled.result(backend="hf")["seconds"]
    gate.touch()
    resumed = run_planted(*arguments, "resume=true", out=out, env={"GATE": str(gate)})
    assert resumed.code == 0, resumed.stdout + resumed.stderr
    assert resumed.result(backend="hf")["seconds"] == seconds
