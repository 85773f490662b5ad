"""Samples of the long studies, so that their commands keep working."""

import re
import subprocess
import sys

import pytest

from proofs.catalog import FAULTS

pytestmark = pytest.mark.proofs


def test_each_real_fault_is_named(run_matrix):
    run = run_matrix("--quick", module="proofs.faults")
    count = len([fault for fault in FAULTS if fault.input != "long"])
    assert f"matrix named {count} of {count} at the right place" in run.stdout, run.stdout + run.stderr
    assert run.code == 0


def test_the_census_passes_models_with_odd_arithmetic():
    command = [sys.executable, "-m", "proofs.census", "diffllama", "rwkv", "xglm", "data2vec-text"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Of the 3 decoder-only ones whose default config builds, 3 pass" in done.stdout
    assert "does not run without positions" in done.stdout


def test_a_kill_loses_nothing():
    done = subprocess.run(
        [sys.executable, "-m", "proofs.kills", "--trials=5"], capture_output=True, text=True
    )
    assert "5 of 5 trials lost nothing" in done.stdout, done.stdout + done.stderr


def test_the_smallest_fault_is_the_one_that_the_docs_give():
    arguments = "--checks", "grads", "--dtypes", "bf16", "--first-seed=910"
    command = [sys.executable, "-m", "proofs.sensitivity", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert re.search(r"one matrix's gradient +\| 2% ", done.stdout), done.stdout + done.stderr
    assert done.returncode == 0


def test_pretrained_cells_raise_no_alarm():
    arguments = (
        "--sweeps",
        "shallow",
        "--seeds=1",
        "dtype=fp32",
        "backend=hf",
        "layout=single",
        "model=smollm2",
    )
    command = [sys.executable, "-m", "proofs.pretrained", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Alarms: 0 in 1 cells" in done.stdout, done.stdout + done.stderr
