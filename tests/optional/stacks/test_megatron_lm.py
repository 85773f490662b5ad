"""Megatron-LM's trainer: its sweep, a planted fault, a real one, and a full-size command."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
BIN = ROOT / ".engines/stacks/megatron_lm/bin"
pytestmark = [
    pytest.mark.stacks,
    pytest.mark.skipif(not BIN.exists(), reason="run `make stacks STACKS=megatron_lm`"),
]
# It needs 16 GPUs with Transformer Engine. Each of its sizes is far beyond a miniature's.
FULL_SIZE = """
    torchrun --nnodes 2 --nproc_per_node 8 pretrain.py
    --num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672 --num-attention-heads 64
    --group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm --disable-bias-linear
    --position-embedding-type rope --max-position-embeddings 64 --seq-length 64
    --tokenizer-type NullTokenizer --vocab-size 1000 --micro-batch-size 4 --global-batch-size 512
    --tensor-model-parallel-size 4 --sequence-parallel
    --pipeline-model-parallel-size 4 --num-layers-per-virtual-pipeline-stage 5
    --bf16 --cross-entropy-loss-fusion --train-iters 1000 --lr 3e-4 --eval-iters 0 --eval-interval 100
"""


def test_each_cell_of_the_sweep_passes_but_for_the_known_fault(run_matrix):
    run = run_matrix("+sweep=stack_megatron_lm")
    for backend in ("stack_megatron_lm", "stack_megatron_lm_moe"):
        assert {row["status"] for row in run.select(backend=backend)} == {"pass", "unsupported"}, run.stdout
        assert {row["status"] for row in run.select(backend=backend, check="step")} == {"pass"}
    assert run.row("weights", backend="stack_megatron_lm_llama3")["status"] == "xfail", run.stdout


def test_gradients_that_are_never_zeroed_are_caught(run_planted):
    run = run_planted([f"backend={name}_megatron_lm checks=[step]" for name in ("stack", "planted")])
    assert run.statuses(backend="stack_megatron_lm") == {"step": "pass"}, run.stdout
    assert run.statuses(backend="planted_megatron_lm") == {"step": "fail"}, run.stdout


def test_the_rope_scaling_factor_is_ignored_without_matrix():
    script = ROOT / "examples/engine_faults/megatron_lm_rope_scaling_factor.py"
    printed = subprocess.run([BIN / "python", script], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines()[-2:] == ["asked for: 32.0", "Megatron: 8.0"]


def test_a_full_size_command_is_judged_as_a_miniature(tmp_path):
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [sys.executable, "-m", "matrix.check", f"out={tmp_path}", "checks=[grads]", "--", *FULL_SIZE.split()],
        cwd=ROOT / "conf/stacks/megatron_lm",
        env=os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=False,
    )
    printed = done.stdout + done.stderr
    assert done.returncode == 0, printed
    assert "at tp2_pp2_vp2_sp, cut from 16 ranks" in printed
    assert "2 cells: 2 pass" in printed
    assert "num_layers from 80 to 4" in printed
    assert "Megatron's local layers stood in" in printed
