"""The key of a cached reference: it changes with all that the reference depends on, and with nothing else."""

import os

import pytest

from runners.base.records import digest
from runners.execute.stages.inputs import reference_key


@pytest.fixture
def key(plan_cell):
    return lambda *arguments: digest(reference_key(plan_cell("backend=hf", "dtype=bf16", *arguments)))


@pytest.mark.parametrize(
    "change",
    [
        *("model=llama", "dtype=fp16", "input=packed", "seed=1", "length=9", "batch_size=4"),
        "checks=[logits]",
        "backend=megatron",  # it accumulates gradients in fp32, and so does its floor
    ],
)
def test_it_changes_with(key, change):
    assert key(change) != key()


@pytest.mark.parametrize(
    "change",
    [
        *("layout=dp2", "backend=deepspeed", "microbatches=2", "limits.half.rms=2"),
        *("steps=2", "lr=0.01", "checks=[grads]"),  # it ends at the first gradient
    ],
)
def test_it_is_shared_across(key, change):
    assert key(change) == key()


def test_it_changes_when_a_checkpoint_is_written_again(key, tiny_checkpoint):
    before = key(f"model={tiny_checkpoint}")
    os.utime(tiny_checkpoint / "model.safetensors")
    assert key(f"model={tiny_checkpoint}") != before


def test_it_changes_with_trust_in_the_models_own_code(plan_cell, tiny_checkpoint):
    cell = plan_cell("backend=hf", f"model={tiny_checkpoint}")
    trusting = cell.but(model=cell.model.but(trust_remote_code=True))
    assert reference_key(trusting) != reference_key(cell)
