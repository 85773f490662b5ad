"""A script's resume, what it saves for use, and the dropout masks that it recomputes."""

import pytest

trainers = pytest.mark.trainers
RECOMPUTES = "recomputes.py {model} "
TRAINER = "with_trainer.py {model} plain --gradient_checkpointing "
PARTS = ("the weights", "the moments", "the schedule", "the place in the data", "the random state")


def resumes(words="", cell=""):
    file = {"script": "scripts/resumes.py {model} {torch_dtype} " + words, "resume_with": "resume"}
    return file, f"checks=[reload] {cell}"


def with_scores(words):
    file, cell = resumes(f"scores {words}")
    return file | {"objective": "recorded"}, cell


def in_stages(words=""):
    file = {"script": f"scripts/resumes_stages.py {words}", "resume_with": "resume"}
    return file, "model=own layout=pp2 checks=[reload]"


# What is lost.
LOST = {
    "loses_moments": (*resumes("loses_moments"), "the moments"),
    "loses_random": (*resumes("loses_random"), "the random state"),
    "loses_schedule": (*resumes("loses_schedule"), "the schedule"),
    "loses_data": (*resumes("loses_data"), "the place in the data"),
}
USUAL = {
    "healthy": resumes(),
    "same_masks": (RECOMPUTES, "checks=[grads]"),
    "other_masks": (RECOMPUTES + "other_masks", "checks=[grads]"),
}
HEALTHY = {
    "bf16": resumes("", "dtype=bf16"),
    "saves_bf16": resumes("saves_bf16"),
    "adapter": resumes("lora", "dtype=bf16"),
    "merged": resumes("lora saves_merged"),
    "tied": resumes("", "model=gpt2"),
    "experts": resumes("", "model=qwen3_moe dtype=bf16"),
    "scores": with_scores(""),
    "scores_adapter": with_scores("lora"),
    "stages": in_stages(),
    "zero3": ({"extends": "script_trainer_resume"}, "layout=dp2_zero3 dtype=bf16 checks=[reload]"),
    "reentrant": (RECOMPUTES + "reentrant", "layout=dp2_zero3 checks=[grads]"),
    "config_dropout": (TRAINER, "model=gpt2 checks=[grads]"),
    "no_dropout": (RECOMPUTES + "no_dropout other_masks", "checks=[grads]"),
    "own_checkpoint": (RECOMPUTES + "own_checkpoint", "checks=[grads]"),
    "faint_merge": resumes("lora faint saves_merged", "dtype=bf16"),
    "keeps_all": (RECOMPUTES + "keeps_all", "checks=[grads]"),
}
# The status, the place, and words of the reason.
WRONG = {
    "loses_weights": (*resumes("loses_weights", "dtype=bf16"), "fail", "step 3", "has lost the weights"),
    "loses_decay": (*resumes("loses_decay"), "fail", "step 3", "weight_decay is 0.0, not 0.01"),
    "faint_base": (
        *resumes("lora faint saves_base", "dtype=bf16"),
        "fail",
        "model.layers.0",
        "without the adapter",
    ),
    "shares_state": (
        RECOMPUTES + "own_checkpoint shares_state",
        "checks=[grads]",
        "fail",
        "model.layers.",
        "draws other masks",
    ),
    "swaps_moments": (*resumes("swaps_moments"), "fail", "step 3", "has lost the moments"),
    "ignores_data_skip": (
        {
            "extends": "script_trainer_resume",
            "resume_with": "--resume_from_checkpoint checkpoint-2 --ignore_data_skip",
        },
        "checks=[reload]",
        "fail",
        "step 3",
        "has lost the place in the data",
    ),
    "ignores_words": (*resumes("ignores_words"), "fail", "step 1", "started from the beginning"),
    "one_stage_loses": (*in_stages("loses_random"), "fail", "step 4", "other masks on rank 1"),
    "saves_late": (*resumes("saves_late"), "unjudged", "", "Have it save sooner"),
    "warms_up": (*resumes("warms_up loses_weights"), "unjudged", "", "name a later one"),
    "saves_prefixed": (*resumes("saves_prefixed"), "fail", "", "names such as _orig_mod."),
    "saves_shard": (*resumes("saves_shard"), "fail", "", "from_pretrained raises"),
    "saves_untrained": (*resumes("saves_untrained", "dtype=bf16"), "fail", "model.", "the untrained weight"),
    "saves_other_config": (*resumes("saves_other_config"), "fail", "lm_head", "its config is not"),
    "saves_base": (*resumes("lora saves_base"), "fail", "lm_head", "the merge is wrong"),
    "untrained_adapter": (*resumes("lora saves_untrained"), "fail", "model.layers.0", "the untrained weight"),
    "config_masks": (
        TRAINER
        + """--gradient_checkpointing_kwargs '{"use_reentrant": false, "preserve_rng_state": false}'""",
        "model=gpt2 checks=[grads]",
        "fail",
        "transformer.h.",
        "draws other masks",
    ),
    "reentrant_masks": (
        RECOMPUTES + "reentrant other_masks",
        "layout=dp2_zero3 checks=[grads]",
        "fail",
        "model.layers.",
        "draws other masks",
    ),
}


@pytest.fixture(scope="module")
def run(run_scripts):
    return run_scripts(USUAL | LOST)


@pytest.fixture(scope="module")
def more(run_scripts):
    return run_scripts(HEALTHY | WRONG)


def test_a_whole_resume_passes_with_the_model_that_it_saved(run):
    assert run.statuses(backend="healthy") == {"reload": "pass"}, run.stdout
    assert not [note for note in run.result(backend="healthy")["notes"] if "saves for use" in note]


@pytest.mark.parametrize("name", LOST)
def test_a_failure_names_what_was_lost_and_nothing_else(run, name):
    row = run.row("reload", backend=name)
    assert (row["status"], row["where"]) == ("fail", "step 3")
    assert [part for part in PARTS if part in row["reason"]] == [LOST[name][2]]


def test_recomputation_must_draw_the_first_masks(run):
    assert run.statuses(backend="same_masks") == {"grads": "pass"}
    row = run.row("grads", backend="other_masks")
    assert row["status"] == "fail"
    assert row["where"].endswith(".self_attn")
    assert "draws other masks than the first pass" in row["reason"]


@trainers
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_script_passes(more, name):
    assert set(more.statuses(backend=name).values()) == {"pass"}, more.stdout
    is_untested = any("saves for use" in note for note in more.result(backend=name)["notes"])
    assert is_untested == (name == "stages")


@trainers
@pytest.mark.parametrize("name", WRONG)
def test_a_mistake_is_named(more, name):
    (row,) = more.select(backend=name)
    status, where, words = WRONG[name][2:]
    assert row["status"] == status
    assert row["where"].startswith(where)
    assert words in row["reason"]


@trainers
def test_only_a_script_with_dropout_and_recomputation_runs_again(more):
    names = "reentrant", "no_dropout", "keeps_all"
    folders = (more.out / "cells" / more.result(backend=name)["id"] for name in names)
    assert [(folder / "dropout-rank0.log").exists() for folder in folders] == [True, False, False]
