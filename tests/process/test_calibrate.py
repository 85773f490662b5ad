import pytest
import yaml

pytestmark = pytest.mark.commands


def test_calibration_raises_a_limit_that_correct_cells_come_near(run_matrix):
    cell = "model=gpt2", "dtype=bf16", "layout=single", "backend=megatron", "checks=[logits]"
    run = run_matrix("--seeds=2", *cell, "limits.half.rms=1.4", module="matrix.calibrate")
    assert "Alarms: 0 in 2 cells" in run.stdout, run.stdout + run.stderr
    assert yaml.safe_load((run.out / "limits.yaml").read_text()) == {"half": {"position": 8, "rms": 2}}
    assert "not marked as calibrated" in run.stdout
