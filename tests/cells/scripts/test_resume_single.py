"""`single` is a plain process, and a script that needs torchrun still runs there."""

import pytest

pytestmark = pytest.mark.trainers
STARTED = "started.py {model} "
NEEDS_TORCHRUN = {
    "reads_rank": (STARTED + "reads_rank", "checks=[grads]", "KeyError: 'LOCAL_RANK'"),
    "reduces_loss": (STARTED + "reduces_loss", "checks=[step]", "process group"),
    "deepspeed": (
        "with_trainer.py {model} plain --deepspeed scripts/ds_config.json",
        "checks=[grads]",
        "before its first forward pass",
    ),
}
PLAIN = {
    "plain": (STARTED, "checks=[grads]"),
    "trainer": ("with_trainer.py {model} plain --bf16 {bf16}", "dtype=bf16"),
    "joins": ("loop.py {model} {torch_dtype}", "checks=[grads]"),
}


@pytest.fixture(scope="module")
def run(run_scripts):
    return run_scripts(PLAIN | NEEDS_TORCHRUN)


def restarts(run, name):
    return [note for note in run.result(backend=name)["notes"] if "as under torchrun" in note]


def test_every_script_passes(run):
    assert run.code == 0, run.stdout


def test_a_plain_process_has_none_of_torchruns_variables(run):
    log = run.out / "cells" / run.result(backend="plain")["id"] / "rank0.log"
    assert "variables: []" in log.read_text()


@pytest.mark.parametrize("name", PLAIN)
def test_a_script_that_runs_by_hand_is_started_once(run, name):
    assert not restarts(run, name)


@pytest.mark.parametrize("name", NEEDS_TORCHRUN)
def test_a_note_says_why_a_script_was_started_again(run, name):
    (note,) = restarts(run, name)
    assert NEEDS_TORCHRUN[name][2] in note
