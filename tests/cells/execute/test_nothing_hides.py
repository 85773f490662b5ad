"""Cells that could look green: with a second fault, a kernel that never ran, or one-token prompts."""

import string

import pytest

from tests.support.engine_versions import HAS_OLD_DEEPSPEED, HAS_OLD_MEGATRON

# Each cell, with the check that its second fault fails.
SECOND_FAULTS = {
    "backend=second_accumulation_fault model=qwen3 layout=tp2": "grads",
    "backend=second_clip_fault layout=pp2": "step",
    "backend=second_loss_fault": "grads",
    "backend=second_mask_fault model=mistral input=packed": "logits",
    "backend=second_send_fault layout=pp2_vp2": "grads",
}
# Each cell, with the checks that its known faults alone fail.
KNOWN_FAULTS = {
    "backend=deepspeed model=gpt2 layout=pp2 dtype=fp16": "grads step",
    "backend=hf model=qwen3 layout=tp2": "grads step",
    "backend=megatron_fused": "grads step" if HAS_OLD_MEGATRON else "",
    "backend=megatron model=mistral input=packed": "logits grads step" if HAS_OLD_MEGATRON else "",
}


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """Enough prompts to fill a batch, each of which is one token to a miniature."""
    path = tmp_path_factory.mktemp("prompts") / "letters.txt"
    path.write_text("\n".join(string.ascii_letters * 5))
    return path


@pytest.fixture(scope="module")
def run(run_planted, letters):
    others = [
        "backend=avoids_padding input=padded",
        "backend=[wrapped_kernel,inherited_forward,inherited_and_built]",
        f"backend=[megatron,blind_attention] model=qwen2 input={letters}",
    ]
    return run_planted([*SECOND_FAULTS, *KNOWN_FAULTS, *others], "checks=[logits,grads,step]")


def axes(cell):
    return dict(word.split("=") for word in cell.split())


@pytest.mark.parametrize("cell", SECOND_FAULTS)
def test_a_second_fault_on_the_known_ones_path_fails(run, cell):
    row = run.row(SECOND_FAULTS[cell], **axes(cell))
    assert row["status"] == "fail"
    assert "with the known fault avoided" in row["reason"] or not HAS_OLD_MEGATRON


@pytest.mark.parametrize("cell", KNOWN_FAULTS)
def test_known_faults_alone_are_foreseen(run, cell):
    statuses = run.statuses(**axes(cell))
    assert statuses == {check: "xfail" if check in KNOWN_FAULTS[cell] else "pass" for check in statuses}


def test_every_fault_that_the_control_avoided_is_named(run):
    reason = run.row("step", backend="deepspeed")["reason"]
    assert "loss scale" in reason
    assert ("tied weight twice" in reason) == HAS_OLD_DEEPSPEED


def test_a_workaround_with_other_input_says_what_it_leaves_open(run):
    row = run.row("logits", backend="avoids_padding")
    assert row["status"] == "xfail"
    assert "changes the input's rows, so a second fault" in row["reason"]


@pytest.mark.parametrize("backend", ["wrapped_kernel", "inherited_forward"])
def test_the_stock_kernel_does_not_stand_in_for_the_named_one(run, backend):
    row = run.row("logits", backend=backend)
    assert row["status"] == "error"
    assert "was never called" in row["reason"]


def test_a_class_that_inherits_forward_counts_once_it_is_built(run):
    assert set(run.statuses(backend="inherited_and_built").values()) == {"pass"}


def test_one_token_prompts_train_and_test_attention(run):
    assert set(run.statuses(backend="megatron", model="qwen2").values()) == {"pass"}
    row = run.row("logits", backend="blind_attention")
    assert (row["status"], row["where"]) == ("fail", "lm_head")
    assert "times the floor" in row["reason"]
