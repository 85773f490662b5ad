"""A command replaces only what a run wrote, and leaves no earlier verdict standing. No engine runs here."""

import shutil
import signal
import subprocess
import sys

import pytest

from matrix import merge
from matrix.running.earlier_run import read_baseline
from matrix.running.ownership import own_reports
from tests.conftest import ROOT

STORED = ROOT / "tests" / "stored" / "format1"
CELL = "qwen2-fp32-pp2-deepspeed-random"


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


def require_withdrawn(out, baseline):
    assert own_reports(out) == []
    assert read_baseline(out) == baseline
    assert [row.status for row in read_baseline(out / "parity.csv").rows] == [
        row.status for row in baseline.rows
    ]
    assert merge.main([str(out), "--out", str(out.with_name("merged"))]) == 1
    assert (out / "cells" / CELL / "result.json").exists()


@pytest.mark.parametrize("module", ["matrix", "matrix.calibrate"])
def test_a_kill_at_the_first_slow_import_leaves_no_pass(passed, write, module):
    baseline = read_baseline(passed)
    killer = write("first/pydantic.py", "import os\nos.kill(os.getpid(), 9)")
    command = [sys.executable, "-m", module, "model=qwen2", f"out={passed}"]
    assert subprocess.run(command, env={"PYTHONPATH": str(killer.parent)}).returncode == -signal.SIGKILL
    require_withdrawn(passed, baseline)


def test_a_typo_in_a_merge_leaves_no_merged_pass(passed, run_matrix, tmp_path):
    out = tmp_path / "all"
    assert merge.main([str(passed), "--out", str(out)]) == 0
    baseline = read_baseline(out)
    assert run_matrix(tmp_path / "absent", module="matrix.merge", out=out, own_process=True).code == 2
    require_withdrawn(out, baseline)
