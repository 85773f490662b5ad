"""Any optimizer and any clip: each fault is named, and its healthy twin passes."""

import pytest

FSDP, DP2 = "layout=dp2_zero3", "layout=dp2"


def loop(words):
    return f"updates.py {{model}} {{torch_dtype}} {words}"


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
    "sums": (loop("adamw by_hand sums"), DP2, "fail", "", "the gradient is 2 × expected"),
    "late_value": (loop("adamw value late"), "", "fail", "weight", "the clip by value at 0.002 never ran"),
}


@pytest.fixture(scope="module")
def run(run_scripts):
    return run_scripts(CASES, "checks=[grads,step]")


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
