"""Shards, launchers, merging and resuming end in one set of reports with the right exit code."""

import json
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

CELLS = ["backend=[hf,nudged] layout=[single,dp2]"]
LOGITS = "checks=[logits]"
VERDICTS = ["pass", "fail", "pass", "fail"]


def statuses(run):
    return [row["status"] for row in run.rows]


@pytest.fixture(scope="module")
def shards(run_planted):
    return [run_planted(CELLS, LOGITS, "shards=2", f"shard={shard}") for shard in range(2)]


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_shards_under_a_launcher(run_planted, launcher, tmp_path):
    summary = tmp_path / "summary.md"
    arguments = "-m", "shards=2", "shard=range(2)", f"hydra/launcher={launcher}"
    run = run_planted(CELLS, LOGITS, *arguments, env={"GITHUB_STEP_SUMMARY": str(summary)})
    assert (run.code, statuses(run)) == (1, VERDICTS), run.stdout + run.stderr
    assert summary.read_text().count("# Parity") == 1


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
    run = run_planted(CELLS, LOGITS, "fail_fast=true", "jobs=1")
    assert (run.code, statuses(run)) == (1, ["pass", "fail", "missing", "missing"])


@pytest.mark.parametrize(("require_all", "code"), [("false", 2), ("true", 1)])
def test_no_gpu_is_a_skip_and_never_the_cpu(run_matrix, require_all, code):
    run = run_matrix("device=cuda", "layout=tp2", LOGITS, f"require_all={require_all}")
    assert (run.code, statuses(run)) == (code, ["skip"])
    assert "needs 1 GPU, and this machine has 0; device=cpu" in run.rows[0]["reason"]


def test_resume_runs_again_what_an_edited_patch_or_checkpoint_touches(
    run_matrix, write, tmp_path, tiny_checkpoint
):
    write("backend/mine.yaml", "extends: hf\npatches: {after_build: [mine.patch]}")
    patch, model = (
        write("mine.py", "def patch(model): pass"),
        shutil.copytree(tiny_checkpoint, tmp_path / "model"),
    )
    cells = f"sweep.include=[{{backend:[hf,mine]}},{{backend:hf,model:'{model}'}}]"
    arguments = "--config-dir", tmp_path, cells, LOGITS, "resume=true"

    def run():
        done = run_matrix(*arguments, out=tmp_path / "out")
        files = [done.out / "cells" / row["cell"] / "result.json" for row in done.rows]
        return statuses(done), [json.loads(file.read_text())["seconds"] for file in files]

    first, first_seconds = run()
    patch.write_text("def patch(model): model.lm_head.weight.data *= 2")
    weights = bytearray((model / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (model / "model.safetensors").write_bytes(weights)
    second, second_seconds = run()
    assert (first, second) == (["pass"] * 3, ["pass", "fail", "pass"])
    assert [one == other for one, other in zip(first_seconds, second_seconds, strict=True)] == [
        True,
        False,
        False,
    ]


def test_a_busy_folder_is_refused_nothing_listens_outside_and_sigterm_writes_reports(
    run_matrix, tmp_path, monkeypatch
):
    monkeypatch.setenv("GATE", str(tmp_path / "gate"))
    out = tmp_path / "out"
    arguments = "--config-dir", "tests/conf", "backend=hf,waits", "layout=dp2", LOGITS, "jobs=1"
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
        driver.send_signal(signal.SIGTERM)
    assert driver.wait() == 130
    assert listening
    assert listening <= {"127.0.0.1", "::1"}
    assert second.code == 2
    assert "Another run is writing" in second.stderr
    assert statuses(second) == ["pass", "missing"]  # the first run's, in the same folder
    assert not psutil.wait_procs(family, timeout=5)[1]
