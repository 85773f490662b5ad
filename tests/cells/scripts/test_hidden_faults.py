"""Faults that a small rate, a skipped step or an unusual loss could hide, each beside its healthy twin."""

import pytest


def loop(words="", **fields):
    return {"script": f"scripts/short_loop.py {{model}} {{torch_dtype}} {words}", **fields}


# The status of `step`, and words of its reason.
CASES = {
    "reshards": (loop("fsdp"), "layout=dp2_zero3", "pass", ""),
    "stays_gathered": (loop("fsdp stays_gathered"), "layout=dp2_zero3", "fail", "forward pass is stale"),
    "small_rate": (loop("small_rate"), "dtype=bf16", "pass", "every learning rate multiplied by"),
    "one_autocast": (loop("small_rate one_autocast"), "dtype=bf16", "fail", "forward pass is stale"),
    "scales": (loop(), "dtype=fp16", "pass", ""),
    "skips_nan": (loop("nan_mask"), "dtype=fp16", "fail", "gave NaN or infinity"),
    "misaligned": (loop("misaligned"), "", "fail", "are not the next token"),
    "one_batch": (loop("one_batch"), "", "fail", "one batch in every step"),
    "keeps_logits": (loop("keeps_logits static_scale"), "", "pass", ""),
    "rmsprop": (loop("rmsprop"), "", "pass", ""),
    "uphill": (loop("rmsprop uphill"), "", "fail", "goes uphill"),
    "smooths_and_flips": (loop("smooths flips_one"), "", "fail", "-1 × expected"),
    "weighs": (loop("weighs"), "", "unjudged", "unequal weights"),
    "weighs_declared": (loop("weighs", objective="recorded"), "", "pass", ""),
    "broken_hook": (loop(patches={"before_build": ["scripts.broken_hook.patch"]}), "", "error", "own hook"),
}
RARER = {
    "drops_nan": (loop("nan_mask drops_nan"), "", "fail", "gave NaN or infinity"),
    "muon": (loop("muon"), "", "pass", ""),
    "muon_forgets": (loop("muon forgets_momentum"), "", "fail", "has lost its state"),
    "leaves_one_out": (loop("rmsprop leaves_one_out"), "", "fail", "no optimizer holds the parameter"),
    "clips_late": (loop("rmsprop clips_late"), "", "fail", "the clip at 1 never ran"),
    "clips_by_hand": (loop("clips_by_hand"), "", "pass", ""),
    "smooths": (loop("smooths"), "", "pass", ""),
    "high_clip": (loop("clips high_clip"), "", "pass", "the clip's threshold divided by"),
    "high_and_late": (loop("clips_late high_clip"), "", "fail", "never ran"),
    "skips_nan_loss": (loop("nan_loss"), "dtype=fp16", "fail", "gave NaN or infinity"),
    "drops_nan_loss": (loop("nan_loss drops_nan"), "", "unjudged", "never backward"),
    "nan_backward": (loop("nan_backward"), "dtype=fp16", "unjudged", "a NaN in the backward pass"),
    "rolls": (loop("rolls"), "", "fail", "as when the labels are rolled"),
    "z_loss": (loop("z_loss"), "dtype=bf16", "pass", ""),
    "slow_group": (loop("slow_group"), "dtype=bf16", "pass", "at the rate of the fastest"),
    "slow_and_stale": (loop("slow_group stale_module"), "dtype=bf16", "fail", "layers.0.mlp.down_proj from"),
    "clamps_by_hand": (loop("clamps_by_hand"), "", "pass", ""),
    "penalty": (loop("penalty", objective="recorded"), "", "pass", ""),
    "smooths_declared": (loop("smooths fsdp", objective="recorded"), "layout=dp2_zero3", "pass", ""),
    "smooths_in_bf16": (loop("smooths", objective="recorded"), "dtype=bf16", "pass", ""),
    "weighs_in_fp16": (loop("weighs", objective="recorded"), "dtype=fp16", "pass", ""),
    "declared_and_flips": (loop("weighs flips_one", objective="recorded"), "", "fail", "-1 × expected"),
}


@pytest.fixture(scope="module")
def run(run_scripts):
    return run_scripts(CASES)


@pytest.fixture(scope="module")
def rarer(run_scripts):
    return run_scripts(RARER)


@pytest.mark.parametrize("name", CASES)
def test_a_step_gets_its_verdict(run, name):
    row = run.row("step", backend=name)
    assert row["status"] == CASES[name][2], row["reason"]
    assert CASES[name][3] in row["reason"]


@pytest.mark.trainers
@pytest.mark.parametrize("name", RARER)
def test_a_rarer_step_gets_its_verdict(rarer, name):
    row = rarer.row("step", backend=name)
    assert row["status"] == RARER[name][2], row["reason"]
    assert RARER[name][3] in row["reason"]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[2] == "pass"])
def test_a_healthy_twin_passes_every_check(run, name):
    assert set(run.statuses(backend=name).values()) == {"pass", "unsupported"}


def test_a_loss_of_no_known_shape_leaves_the_forward_pass_judged(run):
    statuses = run.statuses(backend="weighs")
    assert [statuses[check] for check in ("logits", "loss", "grads")] == ["pass", "unjudged", "unjudged"]


def test_a_dropped_nan_is_marked_so_that_no_expectation_covers_it(run):
    assert all(
        check["has_nan"] for check in run.result(backend="skips_nan")["checks"] if check["status"] == "fail"
    )


def test_the_result_has_the_scripts_own_length(run):
    result = run.result(backend="scales")
    assert (result["num_positions"], result["num_trained_positions"]) == (24, 24)
