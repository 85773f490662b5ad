"""Any optimizer and any clip: each fault is named, and its healthy twin passes."""

import pytest

FSDP, DP2 = "layout=dp2_zero3", "layout=dp2"


def loop(words):
    return f"updates.py {{model}} {{torch_dtype}} {words}"


def split(words):
    return f"split_updates.py {{pp}} {{tp}} {{dp}} {words}"


# The status of `step`, words of its place, and words of its reason.
CASES = {
    "gathers": (loop("gathers by_hand fsdp"), FSDP, "pass", "", ""),
    "alone": (loop("alone by_hand fsdp"), FSDP, "fail", "model.layers", "HandMuon runs on each shard alone"),
    "local_norm": (loop("adamw by_hand fsdp local_norm"), FSDP, "fail", "", "each rank takes the local norm"),
    "signum": (loop("signum none"), "", "pass", "", ""),
    "climbs": (loop("signum none uphill"), "", "fail", "weight", "goes uphill"),
    "forgets": (loop("signum none forgets"), "", "fail", "", "has lost its state"),
}
RARER = {
    "muon_sharded": (loop("muon parts fsdp loads"), FSDP, "pass", "", ""),
    "muon_alone": (
        loop("muon norm fsdp local_shards"),
        FSDP,
        "fail",
        "model.layers",
        "Muon runs on each shard",
    ),
    "muon_alone_bf16": (loop("alone norm fsdp"), f"{FSDP} dtype=bf16", "fail", "model.layers", "each shard"),
    "hand_muon": (loop("dtensor largest fsdp"), FSDP, "pass", "", ""),
    "in_turn": (loop("in_turn by_hand"), DP2, "pass", "", ""),
    "adafactor": (loop("adafactor value loads"), "", "pass", "", ""),
    "relative": (loop("relative clamp"), "", "pass", "", ""),
    "amsgrad": (loop("amsgrad parts_by_hand fsdp loads"), FSDP, "pass", "", ""),
    "noisy": (loop("noisy norm"), "dtype=bf16", "pass", "", ""),
    "cautious": (loop("cautious by_hand new_tensors"), DP2, "pass", "", ""),
    "loads": (loop("sgd clamp loads"), DP2, "pass", "", ""),
    "loads_on_one": (loop("adamw none loads on_first_rank"), DP2, "fail", "", "its update of step1"),
    "stands_still": (loop("signum none stands_still"), "", "fail", "", "does not go against the gradient"),
    "needs_model": (loop("needs_model none"), "", "unjudged", "", "refer to a Qwen2ForCausalLM"),
    "constant": (loop("adamw constant"), "", "fail", "", "by 0.5774 in every step"),
    "no_root": (loop("adamw by_hand no_root"), "", "fail", "", "a clip at no one threshold"),
    "counts_twice": (loop("adamw by_hand counts_twice"), DP2, "fail", "", "counts each gradient 2 times"),
    "sums": (loop("adamw by_hand sums"), DP2, "fail", "", "step1 is 2 × expected"),
    "hidden_constant": (loop("adamw constant_and_norm"), "", "unjudged", "", "two factors on one gradient"),
    "late_by_hand": (loop("adamw by_hand late"), "", "fail", "", "comes after the optimizer's step"),
    "frozen_copy": (loop("adamw frozen_copy"), "", "fail", "", "the clip at 0.25 never ran"),
    "then_zeroes": (loop("signum then_zeroes"), "", "fail", "model.norm", "changed after the clip"),
    "then_halves": (loop("adamw then_halves"), "", "unjudged", "", "two factors on one gradient"),
    "idle_clamp": (loop("signum norm idle_clamp"), "", "pass", "", ""),
    "idle_and_late": (loop("adamw norm idle_clamp late"), "", "fail", "", "the clip at 0.25 never ran"),
    "clamps_and_late": (loop("adamw small_norm also_clamps late"), "", "fail", "", "at 0.01 never ran"),
    "late_value": (loop("adamw value late"), "", "fail", "weight", "the clip by value at 0.002 never ran"),
    "stages": (split("by_hand"), "model=own layout=pp2_dp2", "pass", "", ""),
    "stages_by_torch": (split("by_torch rmsprop"), "model=own layout=pp2", "pass", "", ""),
    "stages_local": (split("by_torch local_norm"), "model=own layout=pp2", "fail", "", "the local norm"),
    "tp": (split("by_hand muon"), "model=own layout=tp2", "pass", "", ""),
    "tp_local": (split("by_hand local_norm"), "model=own layout=tp2", "fail", "", "the local norm"),
    "tp_alone": (split("by_hand alone"), "model=own layout=tp2", "fail", "blocks", "on each shard alone"),
    "flat": (loop("signum by_fsdp1 fsdp1 loads"), FSDP, "pass", "", ""),
}


@pytest.fixture(scope="module")
def run(run_scripts):
    return run_scripts(CASES, "checks=[grads,step]", "steps=2")


@pytest.fixture(scope="module")
def rarer(run_scripts):
    return run_scripts(RARER, "checks=[grads,step]")


def assert_verdict(run, name, status, where, reason):
    row = run.row("step", backend=name)
    assert row["status"] == status, row["reason"]
    assert where in row["where"]
    assert reason in row["reason"]
    if status == "pass":
        assert run.row("grads", backend=name)["status"] == "pass"


@pytest.mark.parametrize("name", CASES)
def test_an_update_gets_its_verdict(run, name):
    assert_verdict(run, name, *CASES[name][2:])


def test_the_report_says_what_was_read_off_and_what_was_compared_with_itself(run):
    notes = str(run.result(backend="gathers")["notes"])
    assert "HandMuon was compared only with itself" in notes
    assert "clips in its own code, by the 2-norm at 0.25" in notes


@pytest.mark.trainers
@pytest.mark.parametrize("name", RARER)
def test_a_rarer_update_gets_its_verdict(rarer, name):
    assert_verdict(rarer, name, *RARER[name][2:])


@pytest.mark.trainers
@pytest.mark.parametrize("name", ["constant", "sums"])
def test_a_wrong_factor_on_the_gradients_is_not_taken_for_a_clip(rarer, name):
    assert rarer.row("grads", backend=name)["status"] == "fail"


@pytest.mark.trainers
def test_a_clip_by_hand_that_changes_nothing_is_not_witnessed(rarer):
    assert "its own clip, because no gradient was that large" in str(
        rarer.result(backend="idle_clamp")["notes"]
    )


@pytest.mark.trainers
def test_a_script_that_resumes_goes_on_from_the_state_that_it_loads(run_scripts, tmp_path):
    layouts = {"ddp": "dp2", "zero2": "dp2_zero2", "zero3": "dp2_zero3"}
    script = "from_checkpoint.py {model} {zero}"
    saving = {name: (f"{script} {tmp_path / name}", f"layout={layout}") for name, layout in layouts.items()}
    run_scripts(saving, "checks=[step]", env={"MATRIX_WRITABLE": str(tmp_path)})
    resuming = {
        name: (f"{script} {tmp_path / name}", f"layout={layout} model={tmp_path / name}")
        for name, layout in layouts.items()
    }
    run = run_scripts(resuming, "checks=[step]")
    for name in layouts:
        assert run.row("step", backend=name)["status"] == "pass", run.stdout
