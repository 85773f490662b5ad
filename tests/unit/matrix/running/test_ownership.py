"""A command replaces only what a run wrote, and leaves no earlier verdict standing. No engine runs here."""

import shutil
from pathlib import Path

import pytest

import matrix
from matrix import calibrate, merge, shrink
from matrix.config.command_line.argv import parse_command_line
from matrix.config.command_line.compose import compose_requests
from matrix.hunting.trials import Trials
from matrix.planning.workload import Workload
from matrix.running.earlier_run import read_baseline
from matrix.running.out import begin_run, read_plan
from matrix.running.ownership import clear_run, own_reports
from runners.errors import UsageError
from tests.conftest import ROOT

STORED = ROOT / "tests" / "stored" / "format1"
CELL = "qwen2-fp32-pp2-deepspeed-random"
THEIRS = {
    "junit.xml": '<?xml version="1.0" encoding="utf-8"?><testsuites name="pytest tests"></testsuites>',
    "plan.json": '{"format_version": "1.2", "resource_changes": []}',
    "parity.md": "# Parity of our two stacks: notes\n",
    "parity.csv": "cell,value\n",
    "parity.html": "<!doctype html><title>Parity</title>",
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def passed(tmp_path):
    """A run of the release, made to exit 0, with all its reports and no hidden file."""
    out = shutil.copytree(STORED, tmp_path / "passed")
    result = out / "cells" / CELL / "result.json"
    result.write_text(result.read_text().replace('"fail"', '"pass"'))
    assert merge.main([str(out), "--out", str(out)]) == 0
    assert len(own_reports(out)) == 4
    for hidden in out.glob(".*"):
        hidden.unlink()
    return out


@pytest.mark.parametrize("name", THEIRS)
@pytest.mark.parametrize("is_in_a_run", [False, True])
def test_a_file_of_another_tool_is_refused_and_kept(passed, write, tmp_path, name, is_in_a_run):
    file = write(f"{passed.name if is_in_a_run else 'theirs'}/{name}", THEIRS[name])
    out, before = file.parent, contents(file.parent)
    for command in (
        lambda: matrix.run(["model=qwen2", f"out={out}"]),
        lambda: merge.main([str(STORED), "--out", str(out)]),
        lambda: calibrate.main([f"out={out}"]),
    ):
        with pytest.raises(UsageError, match="is not from an earlier run"):
            command()
    assert file.read_text() == THEIRS[name]
    assert is_in_a_run or contents(out) == before


def test_a_trial_of_bisect_or_shrink_keeps_another_tools_plan(write):
    file = write("0.19.2/plan.json", THEIRS["plan.json"])
    workload = Workload(compose_requests(parse_command_line([])), {}, [[]])
    with pytest.raises(UsageError, match="is not from an earlier run"):
        Trials(launcher=None).run(workload, file.parent)
    assert file.read_text() == THEIRS["plan.json"]


def test_a_folder_with_a_cells_name_is_refused(write, tmp_path):
    file = write(f"theirs/cells/{CELL}/result.json", "{}")
    with pytest.raises(UsageError, match=CELL):
        merge.main([str(STORED), "--out", str(tmp_path / "theirs")])
    assert file.read_text() == "{}"


def test_other_files_outlast_a_run(write, tmp_path):
    out = tmp_path / "out"
    theirs = [write(f"out/{name}", "theirs") for name in ("notes.md", "cells/mine/a.log", "hydra/mine/a")]
    assert merge.main([str(STORED), "--out", str(out)]) == 1
    theirs += [write(f"out/cells/{CELL}/{name}", "theirs") for name in ("my.log", "plots/a.png")]
    ours = [write(name, "") for name in (f"out/cells/{CELL}/rank7.log", f"out/hydra/{'a' * 32}/job0.json")]
    assert merge.main([str(STORED), "--out", str(out)]) == 1
    assert not any(map(Path.exists, ours))
    clear_run(out)
    assert contents(out) == dict.fromkeys(theirs, b"theirs")


def test_calibrate_keeps_a_users_limits(write):
    file = write("conf/limits.yaml", "half:\n  rms: 9.0\n")
    with pytest.raises(UsageError, match=r"limits\.yaml is not from an earlier run"):
        calibrate.main([f"out={file.parent}"])


def test_shrink_keeps_a_users_report(passed, write):
    result = passed / "cells" / CELL / "result.json"
    result.write_text(result.read_text().replace('"pass"', '"fail"', 1))
    file = write(f"passed/shrunk/{CELL}/weights.md", "# What we found\n")
    with pytest.raises(UsageError, match=r"weights\.md is not from an earlier run"):
        shrink.main([str(passed), CELL])
    assert file.exists()


def test_a_damaged_plan_is_still_ours(passed):
    plan = read_plan(passed)
    (passed / "plan.json").write_text("{")
    begin_run(passed, plan)
    assert read_plan(passed) == plan


def require_withdrawn(out, baseline):
    assert own_reports(out) == []
    assert read_baseline(out) == baseline
    assert [row.status for row in read_baseline(out / "parity.csv").rows] == [
        row.status for row in baseline.rows
    ]
    assert merge.main([str(out), "--out", str(out.with_name("merged"))]) == 1
    assert (out / "cells" / CELL / "result.json").exists()


@pytest.mark.parametrize(
    "typo", ["modle=qwen2", "--fast", "seed=x", "+sweep=nope", "baseline=nope", "seed=0"]
)
def test_a_typo_leaves_no_pass_and_keeps_the_baseline(passed, typo):
    baseline = read_baseline(passed)
    for _ in range(2):
        with pytest.raises(UsageError):
            matrix.run([typo, f"out={passed}"])
    require_withdrawn(passed, baseline)


@pytest.mark.parametrize("word", ["--help", "--cfg=job", "dry_run=true"])
def test_a_command_that_only_prints_changes_nothing(passed, word):
    before = contents(passed)
    try:
        matrix.run([word, f"out={passed}"])
    except UsageError as error:
        assert "Choose a sweep" in str(error)
    assert contents(passed) == before
