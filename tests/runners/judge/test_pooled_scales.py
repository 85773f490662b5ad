"""Gradients that are 5% too large, in a model whose every gradient has 5% of noise in bf16."""

import math
import re
from types import SimpleNamespace

import pytest

from runners.judge.compare.pooled_scales import Pool, Scale
from runners.judge.floors.distances import Errors
from runners.judge.floors.parameter_floors import ParameterFloors

PATCHES = """
def _larger(model, part):
    for name, parameter in model.named_parameters():
        if part in name:
            parameter.register_hook(lambda gradient: gradient * 1.05)

def everything(model):
    _larger(model, "")

def block(model):
    _larger(model, "layers.1.")

def kind(model):
    _larger(model, "experts.down_proj")
"""
POOLS = {
    "everything": "65 of 65 parameters, pooled over the whole model",
    "block": "15 of 65 parameters, pooled over block 1",
    "kind": "4 of 65 parameters, pooled over every block's mlp.experts.down_proj",
}


@pytest.fixture(scope="module")
def run(run_matrix, backend_folder):
    folder = backend_folder(
        {name: {"extends": "hf", "patches": {"after_build": f"larger.{name}"}} for name in POOLS}
    )
    (folder / "larger.py").write_text(PATCHES)
    cells = f"sweep.backends=[hf,{','.join(POOLS)}]", "model=qwen3_next", "dtype=bf16", "checks=[grads,step]"
    return run_matrix("--config-dir", folder, *cells, "timeout=900")


@pytest.mark.parametrize("check", ["grads", "step"])
@pytest.mark.parametrize("backend", POOLS)
def test_a_common_factor_fails_and_is_named(run, backend, check):
    row = run.row(check, backend=backend)
    assert row["status"] == "fail"
    assert POOLS[backend] in row["reason"]
    assert float(re.search(r"is (\S+) × expected", row["reason"])[1]) == pytest.approx(1.05, abs=0.011)


def test_the_healthy_twin_passes_at_the_first_try(run):
    checks = run.result(backend="hf")["checks"]
    assert [(check["status"], check.get("first_ratio")) for check in checks] == [("pass", None)] * 2


def test_a_noisy_parameter_leaves_the_floors_of_steady_ones_low():
    steady = Errors(rms=0.04, scale_error=0.002, shape=(64, 64))
    errors = {f"steady{number}": steady for number in range(30)}
    errors["noisy"] = steady.but(rms=0.4, scale_error=0.1)
    parameters = {name: SimpleNamespace(local_name=name) for name in errors}
    floors = ParameterFloors(parameters, errors, least=0)
    assert floors["noisy"].scale == 0.1
    assert floors["steady0"].scale < 0.003


def test_a_noisy_member_hardly_moves_its_pool():
    pool = Pool("", {"one": Scale(0.05, 0.01), "other": Scale(0.05, 0.01), "noisy": Scale(-0.5, 1.0)})
    assert pool.scale.excess == pytest.approx(0.05, rel=1e-3)
    # Between the floor of two independent members and that of two which always err together.
    assert 0.01 / math.sqrt(2) < pool.scale.floor < 0.01
