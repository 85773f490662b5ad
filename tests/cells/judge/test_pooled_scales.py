"""Gradients that are 5% too large, in a model whose every gradient has 5% of noise in bf16."""

import re

import pytest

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
