"""Shards, launchers, merging and resuming end in one set of reports with the right exit code."""

import json
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from matrix.running.earlier_run import read_baseline

pytestmark = pytest.mark.commands

CELLS = ["backend=[hf,nudged] layout=[single,dp2]"]
LOGITS = "checks=[logits]"
VERDICTS = ["pass", "fail", "pass", "fail"]
PATCH = """
import os, pathlib, torch
# Watching the environment must not break a compiled graph.
compiled = torch.compile(lambda x: x * float(os.getenv("FACTOR")), fullgraph=True, backend="eager")
def read(name): return pathlib.Path(__file__).with_name(name).read_text()
def patch(model): model.lm_head.weight.data *= float({})
"""
REMOTE_CODE = """
import their_helper
from transformers import LlamaConfig, LlamaForCausalLM
class Config(LlamaConfig): pass
class Model(LlamaForCausalLM):
    config_class = Config
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].self_attn.scaling *= 50 * their_helper.FACTOR
"""


def statuses(run):
    return [row["status"] for row in run.rows]


@pytest.fixture(scope="module")
def shards(run_planted):
    return [run_planted(CELLS, LOGITS, "shards=2", f"shard={shard}") for shard in range(2)]


@pytest.mark.parametrize("launcher", ["joblib", pytest.param("submitit_local", marks=pytest.mark.slow)])
def test_shards_under_a_launcher(run_planted, launcher, tmp_path):
    summary = tmp_path / "summary.md"
    arguments = "-m", "shards=2", "shard=range(2)", f"hydra/launcher={launcher}"
    run = run_planted(CELLS, LOGITS, *arguments, env={"GITHUB_STEP_SUMMARY": str(summary)})
    assert (run.code, statuses(run)) == (1, VERDICTS), run.stdout + run.stderr
    assert summary.read_text().count("# Parity") == 1


@pytest.mark.slow
def test_a_job_for_each_value_under_the_basic_launcher(run_matrix):
    run = run_matrix("-m", "backend=hf", "layout=single,pp2", "seed=0,1", LOGITS)
    assert (run.code, statuses(run)) == (0, ["pass", "pass", "unsupported", "unsupported"]), run.stderr
    assert run.rows[0]["error"] != run.rows[1]["error"]


def test_separate_shards_merge_into_the_whole_sweep(run_matrix, shards):
    assert [len(shard.rows) for shard in shards] == [2, 2]
    merged = run_matrix(*(shard.out for shard in shards), module="matrix.merge")
    assert (merged.code, statuses(merged)) == (1, VERDICTS), merged.stderr
    assert statuses(run_matrix(merged.out, module="matrix.merge", out=merged.out)) == VERDICTS


def test_a_shard_that_never_came_back_is_missing(run_matrix, shards):
    assert statuses(run_matrix(shards[0].out, module="matrix.merge")) == [
        "pass",
        "fail",
        "missing",
        "missing",
    ]


def test_a_damaged_result_is_no_pass(run_matrix, shards, tmp_path):
    copy = shutil.copytree(shards[0].out, tmp_path / "copy")
    result = next(copy.glob("cells/*-hf-*/result.json"))
    result.write_text(result.read_text()[:200])
    row = run_matrix(copy, module="matrix.merge").rows[0]
    assert row["status"] == "missing"
    assert "damaged" in row["reason"]


def test_a_second_try_does_not_hide_a_failure(run_matrix, shards, tmp_path):
    copy = shutil.copytree(shards[0].out, tmp_path / "copy")
    result = next(copy.glob("cells/*-nudged-*/result.json"))
    result.write_text(result.read_text().replace('"status": "fail"', '"status": "pass"'))
    for order in ([copy, shards[0].out], [shards[0].out, copy]):
        assert statuses(run_matrix(*order, module="matrix.merge"))[1] == "fail"


def test_fail_fast_stops_at_the_first_failure(run_planted):
    run = run_planted(CELLS, LOGITS, "fail_fast=true", "jobs=1", own_process=True)
    assert (run.code, statuses(run)) == (1, ["pass", "fail", "missing", "missing"])


@pytest.mark.parametrize(("require_all", "code"), [("false", 2), ("true", 1)])
def test_no_gpu_is_a_skip_and_never_the_cpu(run_matrix, require_all, code):
    run = run_matrix("device=cuda", "layout=tp2", LOGITS, f"require_all={require_all}")
    assert (run.code, statuses(run)) == (code, ["skip"])
    assert "needs 1 GPU, and this machine has 0; device=cpu" in run.rows[0]["reason"]


def test_resume_and_the_cache_follow_what_each_cell_read(run_matrix, write, tmp_path, tiny_checkpoint):
    for name, factor in {"edited": "1", "file": "read('factor')", "env": "compiled(torch.ones(1))"}.items():
        write(f"conf/backend/{name}.yaml", f"extends: hf\npatches: {{after_build: [by_{name}.patch]}}")
        write(f"conf/by_{name}.py", PATCH.format(factor))
    write("conf/factor", "1")
    write("library/their_helper.py", "FACTOR = 1")
    plain, remote = (shutil.copytree(tiny_checkpoint, tmp_path / name) for name in ("plain", "remote"))
    write("remote/theirs.py", REMOTE_CODE)
    auto_map = {"AutoConfig": "theirs.Config", "AutoModelForCausalLM": "theirs.Model"}
    config = json.loads((remote / "config.json").read_text())
    write("remote/config.json", json.dumps({**config, "auto_map": auto_map}))
    cells = f"sweep.include=[{{backend:[hf,edited,file,env]}},{{backend:hf,model:['{plain}','{remote}']}}]"
    arguments = "--config-dir", tmp_path / "conf", cells, LOGITS, "resume=true", "trust_remote_code=true"
    paths = {"PYTHONPATH": str(tmp_path / "library"), "HF_MODULES_CACHE": str(tmp_path / "modules")}

    def run(**env):
        done = run_matrix(*arguments, out=tmp_path / "out", env={**paths, **env})
        files = [done.out / "cells" / row["cell"] / "result.json" for row in done.rows]
        return statuses(done), [json.loads(file.read_text())["seconds"] for file in files]

    first, first_seconds = run(FACTOR="1")
    assert first == ["pass"] * 6
    assert run(FACTOR="1", UNRELATED="1", SLURM_JOB_NAME="other") == (first, first_seconds)
    write("conf/by_edited.py", PATCH.format("2.0"))
    write("conf/factor", "2")
    write("library/their_helper.py", "FACTOR = 2.0")  # against its earlier reference, the model would fail
    weights = bytearray((plain / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (plain / "model.safetensors").write_bytes(weights)
    second, second_seconds = run(FACTOR="2")
    assert second == ["pass", "fail", "fail", "fail", "pass", "pass"]
    assert [one == other for one, other in zip(first_seconds, second_seconds, strict=True)] == [True] + [
        False
    ] * 5


def test_a_killed_run_leaves_no_earlier_verdict_but_keeps_it_as_a_baseline(
    run_matrix, shards, write, tmp_path
):
    out = shutil.copytree(shards[0].out, tmp_path / "out")
    write("backend/slow.yaml", "_target_: slow.Engine")
    write("slow.py", f"import time\nopen({str(tmp_path / 'reached')!r}, 'w')\ntime.sleep(600)")
    arguments = "--config-dir", str(tmp_path), "backend=slow", f"out={out}"
    driver = subprocess.Popen([sys.executable, "-m", "matrix", *arguments])
    while driver.poll() is None and not (tmp_path / "reached").exists():
        time.sleep(0.05)
    driver.kill()  # while it plans
    assert driver.wait() == -signal.SIGKILL
    assert not [*out.glob("parity.*"), *out.glob("junit.xml")]
    for baseline in (out, out / "parity.csv"):
        assert [row.status for row in read_baseline(baseline).rows] == ["pass", "fail"]
    assert statuses(run_matrix(out, module="matrix.merge", out=out)) == ["missing"] * 4


def test_a_shard_that_measured_nothing_has_no_verdict_nor_has_their_merge(run_matrix):
    arguments = "device=cuda", "layout=single,dp2", LOGITS, "shards=2"
    runs = [run_matrix(*arguments, f"shard={shard}") for shard in range(2)]
    merged = run_matrix(*(run.out for run in runs), module="matrix.merge")
    assert [run.code for run in (*runs, merged)] == [0, 0, 2]
    for run in (*runs, merged):
        for text in (run.stdout, *((run.out / name).read_text() for name in ("parity.md", "parity.html"))):
            assert "NO VERDICT" in text
            assert "PASS" not in text


def test_a_busy_folder_is_refused_nothing_listens_outside_and_sigterm_writes_reports(
    run_matrix, tmp_path, monkeypatch
):
    monkeypatch.setenv("GATE", str(tmp_path / "gate"))
    out = tmp_path / "out"
    arguments = "--config-dir", "tests/support/conf", "backend=hf,waits", "layout=dp2", LOGITS, "jobs=1"
    driver = psutil.Popen(
        [sys.executable, "-m", "matrix", *arguments, f"out={out}"], stdout=subprocess.DEVNULL
    )
    try:
        while driver.poll() is None and not (tmp_path / "gate.reached").exists():
            time.sleep(0.1)
        family = driver.children(recursive=True)
        listening = {
            each.laddr.ip
            for process in family
            for each in process.net_connections()
            if each.status == "LISTEN"
        }
        second = run_matrix(*arguments, out=out)
    finally:
        driver.send_signal(signal.SIGHUP)
    assert driver.wait() == 130
    assert listening
    assert listening <= {"127.0.0.1", "::1"}
    assert second.code == 2
    assert "Another run is writing" in second.stderr
    assert statuses(second) == ["pass", "missing"]  # the first run's, in the same folder
    assert not psutil.wait_procs(family, timeout=5)[1]
