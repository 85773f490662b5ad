"""Each training check has a fault that fails it."""

import pytest


@pytest.fixture(scope="module")
def run(run_planted):
    cells = [
        "backend=[loads_nothing,forgets_momentum]",
        "backend=mean_of_means checks=[logits,loss,grads]",
        "backend=frozen checks=[grads]",
        "backend=cannot_save checks=[step,reload]",
        "backend=clips_high dtype=bf16",
        "backend=inflated dtype=bf16 checks=[grads]",
        "backend=[drifts,not_finite] layout=dp2 checks=[replicas]",
        "backend=deepspeed_clips_high layout=pp2 checks=[step]",
        "backend=deepspeed_inflated dtype=fp16 checks=[grads]",
        "backend=[overflows,little_room] dtype=fp16 checks=[step]",
    ]
    return run_planted(cells, "reload_layout=single")


def failed(run, backend):
    return {check for check, status in run.statuses(backend=backend).items() if status == "fail"}


def test_mean_of_means_fails_loss_with_the_logits_right(run):
    assert failed(run, "mean_of_means") >= {"loss", "grads"}
    assert run.row("logits", backend="mean_of_means")["status"] == "pass"


def test_a_gradient_five_percent_too_large_fails_in_bf16(run):
    row = run.row("grads", backend="inflated")
    assert (row["status"], row["where"]) == ("fail", "model.layers.3.mlp.up_proj.weight")
    assert "1.05 × expected, in 1 of 51 parameters" in row["reason"]


def test_the_cells_own_overflow_is_not_blamed_on_the_reference(run):
    row = run.row("step", backend="overflows")
    assert (row["status"], row["reason"]) == ("fail", "NaN or infinity in its gradient of step1")


def test_an_overflow_that_a_lower_scale_avoids_is_no_alarm(run):
    assert run.statuses(backend="little_room") == {"step": "pass"}
    assert any("was judged at 64" in note for note in run.result(backend="little_room")["notes"])


def test_a_missing_gradient_fails(run):
    row = run.row("grads", backend="frozen")
    assert (row["status"], row["where"]) == ("fail", "model.layers.1.input_layernorm.weight")
    assert "no rank has it" in row["reason"]


def test_a_clip_ten_percent_off_fails_step_alone_in_bf16(run):
    assert failed(run, "clips_high") == {"step"}


def test_one_bit_of_drift_fails_replicas_and_names_the_ranks(run):
    row = run.row("replicas", backend="drifts")
    assert (row["status"], row["where"]) == ("fail", "model.norm.weight")
    assert "between ranks 0 and 1" in row["reason"]


def test_nan_on_every_rank_is_no_drift_and_no_pass(run):
    row = run.row("replicas", backend="not_finite")
    assert row["status"] == "error" and "has a NaN" in row["reason"]


def test_a_load_that_does_nothing_fails_reload_alone(run):
    assert failed(run, "loads_nothing") == {"reload"}
    assert "still NaN" in run.row("reload", backend="loads_nothing")["reason"]


def test_lost_optimizer_state_fails_reload_alone(run):
    assert failed(run, "forgets_momentum") == {"reload"}
    assert "update" in run.row("reload", backend="forgets_momentum")["reason"]


def test_a_crash_in_save_costs_only_reload(run):
    statuses = run.statuses(backend="cannot_save")
    assert (statuses["step"], statuses["reload"]) == ("pass", "error")


@pytest.mark.parametrize(
    ("backend", "check"), [("deepspeed_clips_high", "step"), ("deepspeed_inflated", "grads")]
)
def test_a_known_fault_does_not_hide_a_smaller_new_one(run, backend, check):
    row = run.row(check, backend=backend)
    assert row["status"] == "fail"
    assert "with the known fault avoided" in row["reason"]


def test_a_stale_router_fails_even_in_bf16(run_planted):
    """On this seed, two updates' rounding would move the router logits of a truth with its own weights."""
    cells = ["model=qwen3_moe dtype=bf16 backend=[megatron,stale_router]"]
    run = run_planted(cells, "checks=[grads,step]", "seed=105")
    assert run.statuses(backend="megatron") == {"grads": "pass", "step": "pass"}
    assert run.statuses(backend="stale_router") == {"grads": "pass", "step": "fail"}
    assert run.row("step", backend="stale_router")["where"] == "model.layers.3.mlp.gate"


def test_a_true_gradient_of_zero_raises_no_alarm(run_planted):
    """With two tokens, the one that has a label attends only to itself, so queries and keys do not matter."""
    run = run_planted(["backend=hf dtype=[fp32,bf16]"], "length=2", "checks=[grads,step]")
    assert {row["status"] for row in run.rows} == {"pass"}, run.stdout


def test_the_curve_is_kept(run):
    step = next(check for check in run.result(backend="loads_nothing")["checks"] if check["check"] == "step")
    losses = step["series"]["loss"]["values"]
    assert len(losses) == 3
    assert losses[-1] < losses[0]
