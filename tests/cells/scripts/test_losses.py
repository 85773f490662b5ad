"""Losses that are no plain cross entropy: each is recognised, and a mistake in it is named."""

import pytest


def loop(flags):
    return {"script": f"scripts/regularised.py {{model}} {{torch_dtype}} {flags}"}


BOTH = "--smoothing 0.125 --z 1e-4"
SMOOTHING_TRAINER = "with_trainer.py {model} plain --bf16 {bf16} --label_smoothing_factor 0.1"

# The status of each check, and words of the reason of `grads` or, for a pass, of the notes.
CASES = {
    "both": (
        loop(BOTH),
        "dtype=bf16",
        "pass",
        "label smoothing of 0.125 and a z-loss of 0.0001 over the lab",
    ),
    "both_means": (loop(f"{BOTH} --mean microbatches"), "dtype=bf16", "fail", "mean of microbatch means"),
}
RARER = {
    "both_in_fp32": (loop(BOTH), "", "pass", "label smoothing of 0.125 and a z-loss of 0.0001"),
    "z_everywhere": (
        loop("--z 2.5e-4 --z_over tokens"),
        "dtype=bf16 layout=dp2",
        "pass",
        "a z-loss of 0.00025 over every position",
    ),
    "z_on_padding": (loop("--z 1e-3 --z_over padding"), "", "unjudged", "positions of padding"),
    "undivided": (loop("--smoothing 0.1 --mean undivided"), "", "fail", "the number of accumulation steps"),
    "entropy": (loop("--smoothing 0.1 --entropy 0.01"), "", "unjudged", "does not recognise"),
    "trainer_smooths": (SMOOTHING_TRAINER, "dtype=bf16", "pass", "with label smoothing of 0.1."),
}


@pytest.fixture(scope="module")
def run(run_scripts):
    return run_scripts(CASES, "checks=[loss,grads]")


@pytest.fixture(scope="module")
def rarer(run_scripts):
    return run_scripts(RARER, "checks=[loss,grads,step]")


def expect(run, name, status, words):
    assert set(run.statuses(backend=name).values()) == {status}, run.stdout
    if status == "pass":
        assert words in str(run.result(backend=name)["notes"])
    else:
        assert words in run.row("grads", backend=name)["reason"]


@pytest.mark.parametrize("name", CASES)
def test_a_loss_gets_its_verdict(run, name):
    expect(run, name, *CASES[name][2:])


@pytest.mark.trainers
@pytest.mark.parametrize("name", RARER)
def test_a_rarer_loss_gets_its_verdict(rarer, name):
    expect(rarer, name, *RARER[name][2:])
