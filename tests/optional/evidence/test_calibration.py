"""Correct cells raise no alarm, over the plain families, the dtypes and the backends."""

import re

import pytest

pytestmark = pytest.mark.evidence


def test_one_seed_raises_no_alarm(run_matrix):
    run = run_matrix("--seeds=1", "--first-seed=160", module="matrix.calibrate")
    assert re.search(r"^Alarms: 0 in \d+ cells", run.stdout, re.MULTILINE), run.stdout + run.stderr
    assert run.code == 0
    assert "calibrated_on: cpu" in (run.out / "limits.yaml").read_text()
