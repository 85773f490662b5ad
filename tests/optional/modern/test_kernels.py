"""Triton's kernels in its interpreter: sound ones pass, faults are named, and bf16 is never blamed."""

import os
import subprocess

import pytest

from matrix.config.backend.kernels import BUILT_PYTHON
from matrix.config.files.paths import ROOT
from runners.backends.server.on_cpu.wrong_dtypes import INTERPRETED_BF16

pytestmark = pytest.mark.modern

_QUICK = "input=few checks=[layers,logits,loss,grads]"
CELLS = [
    f"model=qwen2 backend=[own_kernel,kernel_drops_block] dtype=fp32 {_QUICK}",
    # With `few`, the partial block would lie within a row's last token, which has no gradient.
    "model=qwen2 backend=kernel_drops_gradient_block dtype=fp32 input=few_long checks=[logits,grads]",
    f"model=qwen2 backend=[own_kernel,kernel_falls_back] dtype=bf16 {_QUICK}",
    f"model=qwen2 backend=kernel_rounds_to_bf16 dtype=fp32 {_QUICK}",
    f"model=qwen2 backend=hf_liger dtype=[fp32,bf16] {_QUICK}",
    "model=qwen3_5 backend=hf_fla dtype=fp32 input=few_long checks=[layers,logits]",
    "model=qwen2 backend=script_drops_block dtype=fp32 checks=[layers]",
    "model=qwen2 backend=script_liger dtype=bf16 checks=[layers,grads]",
    "model=own backend=own_class_kernel dtype=fp32 checks=[logits,grads]",
]


@pytest.fixture(scope="module")
def run(run_planted):
    return run_planted(CELLS)


@pytest.mark.parametrize(
    ("backend", "kernel"),
    [
        ("own_kernel", "gated_backward"),
        ("hf_liger", "liger_cross_entropy_kernel"),
        ("hf_fla", "chunk_gated_delta_rule_fwd_kernel_h"),
    ],
)
def test_a_sound_kernel_runs_and_passes(run, backend, kernel):
    assert set(run.statuses(backend=backend, dtype="fp32").values()) == {"pass"}, run.stdout
    assert kernel in run.result(backend=backend, dtype="fp32")["engine"]["interpreted_kernels"]
    assert f"The Triton kernels of {backend} ran in the interpreter, which tests no" in run.stdout


def test_a_stand_in_for_libdevice_is_named(run):
    assert "libdevice's rsqrt needs a GPU: NumPy stood in" in run.stdout


@pytest.mark.parametrize("backend", ["kernel_drops_block", "script_drops_block"])
def test_a_dropped_block_is_named_at_its_module(run, backend):
    row = run.row("layers", backend=backend)
    assert (row["status"], row["where"]) == ("fail", "model.layers.0.mlp"), run.stdout


def test_a_block_that_only_the_backward_pass_drops_fails_only_the_gradients(run):
    statuses = run.statuses(backend="kernel_drops_gradient_block")
    assert statuses == {"logits": "pass", "grads": "fail"}, run.stdout


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("own_kernel", "bf16"),
        ("hf_liger", "bf16"),
        ("script_liger", "bf16"),
        ("kernel_falls_back", "bf16"),
        ("kernel_rounds_to_bf16", "fp32"),
    ],
)
def test_bf16_in_the_interpreter_is_neither_blamed_nor_passed(run, backend, dtype):
    rows = run.select(backend=backend, dtype=dtype)
    assert {row["status"] for row in rows} == {"unjudged"}, run.stdout
    assert all("Triton's interpreter computes bf16 wrongly" in row["reason"] for row in rows)


def test_the_truth_launches_no_kernel(run):
    assert set(run.statuses(backend="own_class_kernel").values()) == {"unjudged"}, run.stdout
    assert "the Triton kernel write_scale" in run.row("grads", backend="own_class_kernel")["reason"]


_IN_A_SERVER = """
from runners.backends.server.on_cpu.wrong_dtypes import announce_bf16

announce_bf16()
import torch, triton
import triton.language as tl

@triton.jit
def square(values, results, DTYPE: tl.constexpr):
    value = tl.load(values).to(DTYPE)
    tl.store(results, value * value)

for dtype in (tl.float32, tl.bfloat16):
    square[(1,)](torch.ones(1, dtype=torch.bfloat16), torch.empty(1), dtype)
    print(dtype)
"""


def test_a_server_announces_bf16_that_is_computed_and_not_what_is_only_widened(write):
    variables = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(ROOT)}
    program = write("server.py", _IN_A_SERVER)
    done = subprocess.run([BUILT_PYTHON, program], env=variables, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["fp32", INTERPRETED_BF16, "bf16"], done.stderr
