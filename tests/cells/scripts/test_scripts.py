"""Real training scripts, each with one habit that must pass or one mistake that must be named."""

import re

import pytest

LOOP = "loop.py {model} {torch_dtype} "
TRAINER = "with_trainer.py {model} "
CORRECT = {
    "habits": (LOOP + "packs dropout checkpointing one_cycle divides_later freezes logs_norm", "layout=dp2"),
    "own_masters": (LOOP + "own_masters", "dtype=bf16"),
    "ds_config": (
        TRAINER + "plain --bf16 {bf16} --deepspeed scripts/ds_config.json --warmup_steps 2 "
        "--report_to wandb --push_to_hub --save_steps 1",
        "layout=dp2_zero2 dtype=bf16",
    ),
}
# The check that fails first, and words of its reason.
WRONG = {
    "ignores_count": (TRAINER + "ignores_count", "", "loss", "4 × the mean of microbatch means"),
    "unaveraged": (
        TRAINER + "plain --bf16 {bf16} --average_tokens_across_devices false",
        "layout=dp2 dtype=bf16",
        "loss",
        "the mean of the ranks' means",
    ),
    "undivided": (LOOP + "undivided", "", "loss", "4 × expected, which is the number of accumulation steps"),
    "no_zero_grad": (LOOP + "no_zero_grad", "", "step", "as when zero_grad is missing"),
    "leaks": (LOOP + "packs masks_nothing", "", "layers", "packed documents attend to each other"),
    "unreduced": (LOOP + "lora unreduced", "layout=dp2", "grads", "not reduced across the ranks"),
    "no_masters": (LOOP + "no_masters", "dtype=bf16", "step", "keeps no fp32 master"),
    "same_data": (LOOP + "same_data", "layout=dp2 checks=[loss]", "loss", "two ranks trained on the same"),
    "clips_early": (LOOP + "clips_early", "", "step", "the clip at 0.5 never ran"),
}
BROKEN = {
    "no_model": (LOOP + "no_model", "", "built no model"),
    "exits": (LOOP + "exits", "", "exited early with code 3"),
    "never_steps": (LOOP + "never_steps little_data", "", "never steps"),
}


@pytest.fixture(scope="module")
def run(run_scripts):
    return run_scripts(CORRECT | WRONG | BROKEN)


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_script_passes(run, name):
    statuses = run.statuses(backend=name)
    assert statuses.pop("reload") == "unsupported"
    assert statuses.pop("replicas") == ("pass" if "dp2" in CORRECT[name][1] else "unsupported")
    assert set(statuses.values()) == {"pass"}, run.stdout


@pytest.mark.parametrize("name", WRONG)
def test_a_mistake_fails_with_its_cause(run, name):
    first = next(
        row for row in run.select(backend=name) if row["status"] != "pass" and row["check"] != "replicas"
    )
    assert (first["check"], first["status"]) == (WRONG[name][2], "fail")
    assert WRONG[name][3] in first["reason"]


def test_the_gradient_has_the_cause_too(run):
    for name in ("ignores_count", "unaveraged", "undivided", "leaks"):
        assert WRONG[name][3] in run.row("grads", backend=name)["reason"]


@pytest.mark.parametrize("name", BROKEN)
def test_a_script_that_trains_nothing_is_an_error_with_its_log(run, name):
    row = run.row("grads", backend=name)
    assert row["status"] == "error"
    assert BROKEN[name][2] in row["reason"]
    assert "loop.py has started in" in run.result(backend=name)["log_tail"]


def test_the_report_says_what_was_changed_or_followed(run):
    notes = " ".join(run.result(backend="habits")["notes"])
    assert "Dropout was turned off" in notes
    assert "freezes 1 of the parameters, starting with model.norm.weight" in notes


def test_a_script_starts_in_a_scratch_folder(run):
    log = run.out / "cells" / run.result(backend="habits")["id"] / "rank0.log"
    assert re.search(r"started in \S+/work/ranks/view/\S+$", log.read_text(), re.MULTILINE)
