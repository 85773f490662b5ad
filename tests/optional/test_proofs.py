"""Samples of the long studies, so that their commands keep working."""

import subprocess
import sys

import pandas
import pytest
import yaml

from matrix.calibrate import find_shortfall
from proofs.catalog import FAULTS


def test_each_real_fault_is_named(run_matrix):
    run = run_matrix("--quick", module="proofs.faults")
    count = len([fault for fault in FAULTS if fault.input != "long"])
    assert f"matrix named {count} of {count} at the right place" in run.stdout, run.stdout + run.stderr
    assert run.code == 0


@pytest.mark.proofs
def test_the_census_passes_models_with_odd_arithmetic():
    command = [sys.executable, "-m", "proofs.census", "diffllama", "rwkv", "xglm", "data2vec-text"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Of the 3 decoder-only ones whose default config builds, 3 pass" in done.stdout
    assert "does not run without positions" in done.stdout


@pytest.mark.proofs
def test_a_kill_loses_nothing():
    done = subprocess.run(
        [sys.executable, "-m", "proofs.kills", "--trials=5"], capture_output=True, text=True
    )
    assert "5 of 5 trials lost nothing" in done.stdout, done.stdout + done.stderr


def test_calibration_raises_a_limit_that_correct_cells_come_near(run_matrix):
    cell = "model=gpt2", "dtype=bf16", "layout=single", "backend=megatron", "checks=[logits]"
    run = run_matrix("--seeds=2", *cell, "limits.half.rms=1.4", module="matrix.calibrate")
    assert "Alarms: 0 in 2 cells" in run.stdout, run.stdout + run.stderr
    assert yaml.safe_load((run.out / "limits.yaml").read_text()) == {"half": {"position": 8, "rms": 2}}
    assert "not marked as calibrated" in run.stdout


@pytest.mark.parametrize(
    ("num_fp32", "num_half", "said"), [(2, 2, "in 4 cells"), (0, 100, "in 0 fp32 cells"), (24, 76, None)]
)
def test_it_takes_enough_cells_of_each_precision_to_calibrate(num_fp32, num_half, said):
    precisions = ["fp32"] * num_fp32 + ["half"] * num_half
    ratios = pandas.DataFrame({"cell": range(len(precisions)), "precision": precisions, "check": "step"})
    shortfall = find_shortfall(ratios)
    assert said in shortfall if said else shortfall is None
