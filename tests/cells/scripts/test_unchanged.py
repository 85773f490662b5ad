"""Watching changes nothing: each example script has the same losses with matrix and without it."""

import json
import os
import subprocess
import sys

import pytest

from matrix.config.files.paths import CONF
from tests.conftest import PLANTED

pytestmark = pytest.mark.slow
CELLS = {
    "script_torch": "layout=dp2_zero3 dtype=bf16",
    "script_accelerate": "layout=dp2_zero2",
    "script_trainer": "dtype=bf16",
    "script_trl": "",
    "script_lora": "",
    "script_dpo": "",
}


@pytest.fixture(scope="module")
def logs(run_scripts, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("losses"), {}
    for name, cell in CELLS.items():
        (folder / name).mkdir()
        env = dict.fromkeys(("LOSS_LOG", "MATRIX_WRITABLE"), str(folder / name))
        file = {"extends": name, "env": env, "patches": {"before_build": ["scripts.loss_log.watch"]}}
        cases[f"logged_{name}"] = file, cell
    run = run_scripts(cases)
    assert run.code == 0, run.stdout
    alone = {
        "LOSS_LOGS": str(folder),
        "SCRIPTS": str(CONF / "scripts"),
        "OMP_NUM_THREADS": "1",
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    subprocess.run(
        [sys.executable, PLANTED / "scripts" / "loss_log.py"], env=os.environ | alone, check=True, timeout=900
    )
    return folder


@pytest.mark.parametrize("name", CELLS)
def test_the_losses_are_bit_equal(logs, name):
    for rank in range(2 if "dp2" in CELLS[name] else 1):
        watched, alone = (
            json.loads((logs / name / f"{run}{rank}.json").read_text()) for run in ("with", "without")
        )
        assert len(set(watched)) >= 3
        assert watched == alone
