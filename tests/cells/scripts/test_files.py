"""The files that a script is given, and those that it must leave alone."""

import re
from pathlib import Path

import datasets
import pytest

from runners.confinement import landlock


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real").resolve()
    for name in ("checkpoint-1000", "checkpoint-2000"):
        (folder / name).mkdir()
        (folder / name / "weights").write_text("weeks of training")
    datasets.Dataset.from_dict({"number": [1, 2]}).save_to_disk(folder / "data")
    (folder / "rows.jsonl").write_text('{"text": "one"}\n')
    return folder


@pytest.fixture(scope="module")
def before(real):
    return contents(real)


@pytest.fixture(scope="module")
def run(run_scripts, real, before, tmp_path_factory):
    saving = f"--output_dir {real} --save_steps 1 --save_total_limit 2 --dataloader_num_workers 1"
    cases = {
        "absolute": (f"with_trainer.py {{model}} plain {saving}", "layout=dp2 checks=[grads]"),
        "default_dtype": (f"writes.py {{model}} auto autocasts {real}", "dtype=bf16 checks=[step]"),
        "with_masters": (f"writes.py {{model}} float32 autocasts {real}", "dtype=bf16 checks=[step]"),
    }
    for habit in ("overwrites", "spawns", "misleads", "tidies"):
        if habit != "spawns" or landlock.version():
            cases[habit] = (f"writes.py {{model}} auto {habit} {real}", "checks=[loss]")
    objective = {"script": "scripts/loop.py {model} float32", "objective": "scripts.clears.loss"}
    cases["objective"] = (objective, "checks=[loss]")
    env = {"HF_HOME": str(tmp_path_factory.mktemp("hf")), "REAL": str(real)}
    return run_scripts(cases, env=env, preload=[])  # as for a user, the imports come after the confinement


def log_of(run, name):
    return (run.out / "cells" / run.result(backend=name)["id"] / "rank0.log").read_text()


def test_no_script_changes_the_users_files(run, real, before):
    assert run.rows
    assert contents(real) == before


def test_an_absolute_output_folder_gets_its_verdict(run, real):
    assert run.statuses(backend="absolute") == {"grads": "pass"}, run.stdout
    assert f"an empty folder of its own in place of {real}" in " ".join(
        run.result(backend="absolute")["notes"]
    )


def test_a_script_that_carries_on_gets_its_verdict_and_a_note(run, real):
    assert run.statuses(backend="tidies") == {"loss": "pass"}, run.stdout
    assert f"tidies tried to change {real}/" in " ".join(run.result(backend="tidies")["notes"])


@pytest.mark.parametrize("name", ["overwrites", "spawns", "misleads", "objective"])
def test_a_refused_write_is_named_with_its_fix(run, real, name):
    if not run.select(backend=name):
        pytest.skip("this kernel has no Landlock")
    row = run.row("loss", backend=name)
    assert row["status"] == "error"
    assert re.search(rf"{real}/.*Point it at {{scratch}}", row["reason"])


def test_the_temporary_folder_is_removed(run):
    assert not Path(re.search("temporary folder: (.*)", log_of(run, "tidies"))[1]).parent.exists()


def test_a_miniature_is_stored_in_the_cells_dtype(run):
    assert "stored in torch.bfloat16 bfloat16\n" in log_of(run, "with_masters")
    assert "stored in torch.float32 float32\n" in log_of(run, "tidies")


def test_a_script_that_keeps_the_checkpoints_dtype_has_no_masters(run):
    assert run.statuses(backend="with_masters") == {"step": "pass"}, run.stdout
    row = run.row("step", backend="default_dtype")
    assert row["status"] == "fail"
    assert "no fp32 master" in row["reason"]
