"""Training in fp8 through torchao, which `pip=` installs, and quantized checkpoints on the other engines."""

import pytest

pytestmark = pytest.mark.modern
TORCHAO = "pip=torchao==0.18.0"


@pytest.fixture(scope="module")
def planted(run_planted):
    cells = ["backend=[hf,stale_fp8_scale,ignores_fp8] dtype=fp8"]
    return run_planted(cells, TORCHAO, "checks=[layers,grads]")


def test_torchaos_layers_pass_and_the_report_says_what_could_hide(planted):
    assert planted.statuses(backend="hf") == {"layers": "pass", "grads": "pass"}
    assert "In fp8, qwen2 can pass with logits that are off by 30%" in planted.stdout


def test_a_stale_scale_is_named_at_its_layer(planted):
    row = planted.row("layers", backend="stale_fp8_scale")
    assert (row["status"], row["where"]) == ("fail", "model.layers.1.mlp.down_proj")
    assert "stale" in row["reason"]


def test_a_cell_that_ran_in_bf16_does_not_pass(planted):
    assert planted.statuses(backend="ignores_fp8") == {"layers": "fail", "grads": "fail"}
    assert "computes in bfloat16" in planted.row("grads", backend="ignores_fp8")["reason"]


def test_the_example_script_trains_in_fp8(run_matrix):
    run = run_matrix("backend=script_fp8", "dtype=fp8", "layout=dp2_zero3", TORCHAO, "checks=[layers,step]")
    assert run.statuses() == {"layers": "pass", "step": "pass"}
    assert "Not witnessed" not in run.stdout


@pytest.mark.parametrize(
    ("cell", "status", "is_dequantized_by_matrix"),
    [
        ("model=deepseek_v3_fp8 backend=hf", "xfail", False),
        ("model=qwen3_fp8 backend=hf layout=tp4", "xfail", False),
        ("model=gpt_oss_mxfp4 backend=deepspeed", "pass", False),
        ("model=qwen3_fp8 backend=script_torch dtype=bf16", "pass", False),
        ("model=deepseek_v3_fp8 backend=megatron layout=dp2_ep2", "pass", True),
        ("model=gpt_oss_mxfp4 backend=deepspeed layout=pp2", "pass", True),
    ],
)
def test_the_report_says_whose_dequantizing_was_tested(run_matrix, cell, status, is_dequantized_by_matrix):
    run = run_matrix(*cell.split(), "checks=[weights]")
    assert run.statuses() == {"weights": status}
    assert ("matrix dequantized" in run.stdout) == is_dequantized_by_matrix
