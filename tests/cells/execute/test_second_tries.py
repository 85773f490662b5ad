"""What a small rate, a run at a lower loss scale or a short input would hide."""

import pytest

ADAMW = {"type": "AdamW", "params": {"lr": 1e-5, "weight_decay": 0.01, "torch_adam": True}}
WARMUP = {"type": "WarmupLR", "params": {"warmup_num_steps": 1000, "warmup_max_lr": 1e-5}}
OVERLAPS = {
    **dict.fromkeys(("overlap_grad_reduce", "overlap_param_gather", "moe_shared_expert_overlap"), True),
    "bucket_size": 10000,
    "moe_token_dispatcher_type": "alltoall",
    "lr": 2e-5,
    "adam_eps": 1e-8,
}
EXPERTS = "model=qwen2_moe dtype=bf16 layout=dp2_zero1 checks=[step]"
IN_BF16 = "dtype=bf16 layout=dp2_zero2 checks=[step]"


def planted(base, patch, **fields):
    return {"extends": base, "patches": {"after_build": [f"planted_hidden.{patch}"]}, **fields}


@pytest.fixture(scope="module")
def run(run_planted, backend_folder, tmp_path_factory):
    mark = {"NAN_MARK": str(tmp_path_factory.mktemp("nan") / "mark")}
    cases = {
        "decays": ({"extends": "deepspeed", "options": {"optimizer": ADAMW}}, "checks=[step]"),
        "no_decay": (planted("decays", "lose_decay"), "checks=[step]"),
        "no_decay_in_bf16": (planted("decays", "lose_decay"), IN_BF16),
        "adapter": ({"extends": "decays", "lora": {"r": 4, "target_modules": ["q_proj"]}}, IN_BF16),
        "adapter_no_decay": (planted("adapter", "lose_decay"), IN_BF16),
        "warms_up": ({"extends": "decays", "options": {"scheduler": WARMUP}}, IN_BF16),
        "high_clip": ({"extends": "deepspeed", "options": {"gradient_clipping": 100}}, "checks=[step]"),
        "never_clips": (planted("high_clip", "never_clip"), "checks=[step]"),
        "stale_gate": ({"extends": "megatron", "options": OVERLAPS}, EXPERTS),
        "fresh_gate": ({"extends": "stale_gate", "options": {"moe_shared_expert_overlap": False}}, EXPERTS),
        "nan_once": (planted("hf", "give_nan_once", env=mark), "dtype=fp16 checks=[grads]"),
        "rounds_positions": (planted("hf", "round_positions"), "dtype=bf16 checks=[logits]"),
        "plain": ({"extends": "hf"}, "model=gpt2 dtype=bf16 checks=[logits,step]"),
    }
    folder = backend_folder({name: file for name, (file, _) in cases.items()})
    cells = [f"backend={name} {cell}" for name, (_, cell) in cases.items()]
    return run_planted(cells, "--config-dir", folder, "known_faults=false")


@pytest.mark.parametrize("name", ["decays", "adapter", "warms_up", "fresh_gate"])
def test_a_correct_step_at_a_small_rate_passes_at_a_larger_one_too(run, name):
    row = run.row("step", backend=name)
    assert row["status"] == "pass", row["reason"]
    assert "every learning rate multiplied by" in row["reason"]
    assert any("so it ran again" in note for note in run.result(backend=name)["notes"])


def test_a_warm_up_gets_a_step_after_its_first_update(run):
    assert "4 steps" in run.row("step", backend="warms_up")["reason"]


@pytest.mark.parametrize("name", ["no_decay", "no_decay_in_bf16", "adapter_no_decay"])
def test_a_lost_decay_fails_at_a_small_rate(run, name):
    row = run.row("step", backend=name)
    assert row["status"] == "fail"
    assert "has no weight decay" in row["reason"]


def test_a_stale_gate_fails_at_a_small_rate(run):
    row = run.row("step", backend="stale_gate")
    assert row["status"] == "fail"
    assert "shared_expert_gate from before the last update" in row["reason"]


def test_a_clip_that_no_gradient_reaches_is_lowered(run):
    for name, status in ("high_clip", "pass"), ("never_clips", "fail"):
        row = run.row("step", backend=name)
        assert row["status"] == status
        assert "the clip's threshold divided by" in row["reason"]


def test_our_own_recipe_needs_no_second_run(run):
    row = run.row("step", backend="plain")
    assert (row["status"], row["reason"]) == ("pass", "")


def test_a_lower_loss_scale_erases_no_nan_of_the_forward_pass(run):
    assert run.statuses(backend="nan_once") == {"grads": "fail"}


def test_the_default_input_reaches_past_position_256(run):
    row = run.row("logits", backend="rounds_positions")
    assert (row["status"], row["where"]) == ("fail", "lm_head")
    assert "times the floor" in row["reason"]
    result = run.result(backend="plain")
    assert run.row("logits", backend="plain")["status"] == "pass"
    assert (result["num_positions"], result["num_trained_positions"]) == (321, 17)
    assert result["without_dropout"]
