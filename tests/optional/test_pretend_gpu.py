"""The real engines on CPU tensors that are labelled as `cuda`. No CUDA code runs: this is no GPU run."""

import re
from importlib import metadata

import pytest
import torch

from tests.support.gpus import FOUR_GPUS, LISTS_A_GPU, ONE_GPU, PRETEND

pytestmark = pytest.mark.pretend_gpu
FORWARD = "checks=[weights,logits]"
# Each cell, with the checks that xfail on a CPU over plain gloo.
SHARING = {
    "backend=megatron layout=dp2_zero1": "reload",
    "backend=megatron layout=dp2_ep2 model=mixtral": "",
    "backend=deepspeed layout=pp2": "step",
    "backend=deepspeed layout=dp2_zero3": "",
    "backend=megatron_deepspeed layout=tp2 dtype=bf16": "",
}
OVER_NCCL = [
    "backend=megatron layout=tp2_pp2",
    "backend=deepspeed layout=dp2_zero3",
    "backend=script_torch layout=dp2",
    "backend=script_torch layout=dp2_zero3",
]
# Later releases of megatron-core launch a Triton kernel for a fusion, and that takes a real GPU.
fuses = pytest.mark.skipif(
    not metadata.version("megatron-core").startswith("0.16"), reason="its fused kernels need a real GPU"
)
FUSED = [
    "backend=megatron_fused dtype=bf16 input=aligned layout=pp2 checks=[logits,grads]",
    f"backend=megatron_fused dtype=bf16 input=random {FORWARD}",
    f"backend=megatron_fused dtype=bf16 input=padded {FORWARD}",
    f"backend=fused_softmax dtype=bf16 input=[aligned,random,padded] {FORWARD}",
]
INPUTS = {"aligned": "pass", "random": "error", "padded": "fail"}  # Megatron gives that kernel no mask
SCRIPTS = [
    "backend=script_with_tf32 checks=[logits,grads]",
    "backend=[script_with_host_messages,script_without_gloo] layout=dp2 checks=[loss]",
]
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


def log_of(run, rank, **wanted):
    return (run.out / "cells" / run.result(**wanted)["id"] / f"rank{rank}.log").read_text()


@pytest.fixture(scope="module")
def run(run_planted):
    return run_planted([*SHARING, *MISTAKES], "--config-dir", PRETEND, "steps=2", env=ONE_GPU)


@pytest.fixture(scope="module")
def on_four(run_planted):
    cells = [*OVER_NCCL, *SCRIPTS, *FUSED, f"backend=hf model=qwen3_5 {FORWARD}"]
    return run_planted(cells, "--config-dir", PRETEND, "steps=2", env=FOUR_GPUS)


@pytest.mark.parametrize("cell", SHARING)
def test_ranks_that_share_a_gpu_get_the_verdicts_of_plain_gloo(run, cell):
    statuses = run.statuses(**axes(cell))
    assert statuses.pop("replicas") in ("pass", "unsupported")
    assert statuses == {check: "xfail" if check in SHARING[cell] else "pass" for check in statuses}, (
        run.stdout
    )
    assert run.row("logits", **axes(cell))["device"] == "cuda-shared"


@pytest.mark.parametrize("cell", OVER_NCCL)
def test_ranks_with_a_gpu_each_pass_over_nccl(on_four, cell):
    statuses = on_four.statuses(**axes(cell))
    assert set(statuses.values()) <= {"pass", "unsupported"}, on_four.stdout
    assert statuses["grads"] == statuses["step"] == "pass"
    result = on_four.result(**axes(cell))
    assert (result["device"], result["tf32"]) == ("cuda", False)
    assert re.search(r"pretend GPU 1 of \d(,\d)+, over nccl", log_of(on_four, 1, **axes(cell)))


def test_the_floor_follows_a_script_that_turns_on_tf32(on_four):
    """It also names in `must_call` a function that runs only going backward."""
    assert on_four.statuses(backend="script_with_tf32") == {"logits": "pass", "grads": "pass"}, on_four.stdout
    assert on_four.result(backend="script_with_tf32")["tf32"]
    rounded = on_four.row("logits", backend="script_with_tf32")
    plain = on_four.row("logits", backend="script_torch", layout="dp2")
    assert float(rounded["error"]) > 100 * float(plain["error"])


def test_a_script_keeps_gloo_for_the_host_only_if_it_asks(on_four):
    assert on_four.statuses(backend="script_with_host_messages") == {"loss": "pass"}, on_four.stdout
    assert "device type cpu" in on_four.row("loss", backend="script_without_gloo")["reason"]


def test_only_a_gpus_ranks_import_the_kernels_of_recurrent_layers(on_four):
    assert set(on_four.statuses(model="qwen3_5").values()) == {"pass"}, on_four.stdout
    folder = on_four.out / "cells" / on_four.result(model="qwen3_5")["id"]
    assert {log.name for log in folder.glob("*.log") if "stand-in kernel" in log.read_text()} == {"rank0.log"}


@fuses
def test_a_fusion_is_listed_only_if_its_kernel_ran(on_four):
    def fusions(input):
        assert set(on_four.statuses(backend="megatron_fused", input=input).values()) == {"pass"}
        return on_four.result(backend="megatron_fused", input=input)["engine"]["fusions"]

    own = "bias_activation_fusion bias_dropout_fusion cross_entropy_loss_fusion"
    assert fusions("aligned") == f"{own} masked_softmax_fusion"
    assert fusions("random") == fusions("padded") == own
    assert "since no kernel was called: masked_softmax_fusion." in on_four.stdout
    assert "leaves masked_softmax_fusion off under a mask" in on_four.stdout


@fuses
def test_a_softmax_kernel_that_the_user_names_must_run_and_is_judged(on_four):
    rows = {name: on_four.row("logits", backend="fused_softmax", input=name) for name in INPUTS}
    assert {name: row["status"] for name, row in rows.items()} == INPUTS
    assert "input=aligned" in rows["random"]["reason"]


def test_identical_does_not_blame_an_upgrade_for_noise(run_matrix):
    cells = "backend=[noisy_copy,noisy_and_changed,noisy_with_other_forward,noisy]", "against=noisy"
    run = run_matrix("--config-dir", PRETEND, *cells, "checks=[logits,grads]", env=ONE_GPU)
    rows = {row["backend"]: row for row in run.select(check="identical")}
    verdicts = {name: (row["status"], "deterministic" in row["reason"]) for name, row in rows.items()}
    assert verdicts == {
        "noisy_copy": ("pass", True),
        "noisy_and_changed": ("fail", True),
        "noisy_with_other_forward": ("fail", False),
        "noisy": ("fail", False),  # against itself, the noise is what was asked about
    }, run.stdout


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
    env = {**ONE_GPU, "MATRIX_STREAM": "1"}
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
