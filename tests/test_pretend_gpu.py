"""The real engines on CPU tensors that are labelled as `cuda`. No CUDA code runs: this is no GPU run."""

import os
from importlib import metadata
from pathlib import Path

import pytest
import torch

PRETEND = Path(__file__).parent / "pretend_gpu"
LISTS_A_GPU = {"PATH": f"{PRETEND}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0"}
# Each cell, with the checks that xfail on a CPU over plain gloo.
SHARING = {
    "backend=megatron layout=tp2_pp2": "",
    "backend=megatron layout=dp2_zero1": "reload",
    "backend=megatron layout=dp2_ep2 model=mixtral": "",
    "backend=deepspeed layout=pp2": "step",
    "backend=deepspeed layout=dp2_zero3": "",
    "backend=megatron_deepspeed layout=tp2 dtype=bf16": "",
    "backend=hf layout=dp2": "",
}
# Later releases of megatron-core launch a Triton kernel for a fusion, and that takes a real GPU.
FUSES = metadata.version("megatron-core").startswith("0.16")
ALONE = f"backend={'megatron_fused' if FUSES else 'megatron'} layout=single dtype=bf16"
MISTAKES = {
    "backend=batch_left_on_host": ("logits", "ranks: RuntimeError: Expected all tensors"),
    "backend=mask_made_on_host": ("logits", "masked_fill"),
    "backend=messages_not_staged layout=pp2": ("logits", "gloo got a cuda tensor"),
    "backend=reference_left_on_gpu input=packed": ("logits", "reference: RuntimeError: Expected all tensors"),
    "backend=judge_left_on_gpu": ("reload", "judge: RuntimeError: Expected all tensors"),
    "backend=tf32_in_ranks_alone": ("logits", "the ranks used TF32 and the floor did not"),
}


def axes(cell):
    return dict(word.split("=") for word in cell.split())


@pytest.fixture(scope="module")
def run(run_planted):
    env = {**LISTS_A_GPU, "PYTHONPATH": str(PRETEND)}
    return run_planted([*SHARING, ALONE, *MISTAKES], "--config-dir", PRETEND, "steps=1", env=env)


@pytest.mark.parametrize("cell", SHARING)
def test_ranks_that_share_a_gpu_get_the_verdicts_of_plain_gloo(run, cell):
    statuses = run.statuses(**axes(cell))
    assert statuses.pop("replicas") in ("pass", "unsupported")
    assert statuses == {check: "xfail" if check in SHARING[cell] else "pass" for check in statuses}, (
        run.stdout
    )
    assert run.row("logits", **axes(cell))["device"] == "cuda-shared"


def test_a_rank_with_a_gpu_of_its_own_asks_for_nccl(run):
    assert set(run.statuses(**axes(ALONE)).values()) == {"pass", "unsupported"}, run.stdout
    result = run.result(**axes(ALONE))
    assert (result["device"], result["tf32"]) == ("cuda", False)
    assert "over nccl" in (run.out / "cells" / result["id"] / "rank0.log").read_text()


@pytest.mark.skipif(not FUSES, reason="the fused kernels of this megatron-core need a real GPU")
def test_the_result_lists_the_fusions_that_were_on(run):
    fusions = run.result(**axes(ALONE))["engine"]["fusions"]
    assert fusions == "bias_activation_fusion bias_dropout_fusion cross_entropy_loss_fusion"


def test_the_report_says_which_cells_shared(run):
    markdown = (run.out / "parity.md").read_text()
    assert markdown.count("(shared)") == len(SHARING) + 1
    assert "so NCCL was not tested there" in markdown


@pytest.mark.parametrize("cell", MISTAKES)
def test_a_planted_mistake_is_an_error(run, cell):
    check, said = MISTAKES[cell]
    row = run.row(check, **axes(cell))
    assert row["status"] == "error"
    assert said in row["reason"]


def test_a_streamed_reference_keeps_to_the_device_and_finds_faults(run_planted):
    env = {**LISTS_A_GPU, "PYTHONPATH": str(PRETEND), "MATRIX_STREAM": "1"}
    cells = "backend=megatron model=llama dtype=bf16", "backend=nudged", "backend=mean_of_means"
    run = run_planted(cells, "steps=2", "batch_size=8", "reload_layout=single", env=env)
    assert set(run.statuses(backend="megatron").values()) == {"pass", "unsupported"}, run.stdout
    assert run.row("layers", backend="nudged")["where"] == "model.layers.2.mlp"
    assert "mean of microbatch means" in run.row("grads", backend="mean_of_means")["reason"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use a GPU here")
def test_a_gpu_that_torch_cannot_use_ends_the_run_with_one_message(run_matrix):
    run = run_matrix("backend=hf", env=LISTS_A_GPU)
    assert run.code == 2
    (line,) = (run.stdout + run.stderr).splitlines()
    assert "device=cpu" in line
