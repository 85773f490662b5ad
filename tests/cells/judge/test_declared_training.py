"""The truth follows the optimizer, clip, schedule and loss that a backend declares, and nothing else."""

import fnmatch
import re

import pytest

_ADAM = {"lr": 1e-3, "torch_adam": True}
_WARMUP = {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 2, "total_num_steps": 6}}
BACKENDS = {
    "own_adam": {
        "extends": "deepspeed",
        "options": {
            "optimizer": {"type": "AdamW", "params": _ADAM},
            "scheduler": _WARMUP,
            "gradient_clipping": 1.0,
        },
    },
    "own_sgd": {
        "extends": "deepspeed",
        "loss_mean": "microbatches",
        "options": {
            "optimizer": {"type": "SGD", "params": {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.1}},
            "gradient_clipping": 0,
        },
    },
    "adagrad": {"extends": "deepspeed", "options": {"optimizer": {"type": "Adagrad"}}},
    "scheduled": {
        "extends": "megatron",
        "options": {
            "lr_warmup_steps": 1,
            "lr_decay_steps": 5,
            "lr_decay_style": "linear",
            "decoupled_weight_decay": False,
            "clip_grad": 1000,
        },
    },
    "late_gather": {
        "extends": "megatron",
        "options": {"overlap_grad_reduce": True, "overlap_param_gather": True},
    },
    "said_tokens": {"extends": "megatron_stock", "loss_mean": "tokens"},
    "said_pooled": {"extends": "megatron", "balancing_loss": "pooled"},
    "unbalanced": {"extends": "hf", "balancing_loss": "none"},
    "z_loss": {"extends": "megatron", "options": {"moe_z_loss_coeff": 0.01}},
    "asks_for_balance": {"extends": "hf", "options": {"output_router_logits": True}},
    "piped_unbalanced": {"extends": "deepspeed", "balancing_loss": "none"},
    "piped_z_loss": {"extends": "megatron_deepspeed", "options": {"model": {"moe_z_loss_coeff": 0.01}}},
    "half_masters": {"extends": "deepspeed", "options": {"bf16": {"bf16_master_weights_and_grads": True}}},
    "never_warm": {
        "extends": "deepspeed",
        "options": {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0}}},
    },
    "skips_steps": {
        "extends": "megatron",
        "_target_": "planted_engines.AlwaysOverflows",
        "options": {"clip_grad": 0, "weight_decay": 0},
    },
    "reloads_wrong_norm": {"extends": "megatron", "_target_": "planted_engines.NormDoubledByLoad"},
    "silent": {"extends": "hf", "_target_": "planted.ReportsNoGradients"},
    "silent_clips_high": {"extends": "hf", "_target_": "planted.SilentlyClipsHigh"},
}


@pytest.fixture(scope="module")
def run(run_planted, backend_folder):
    folder = backend_folder(BACKENDS)
    cells = [
        "backend=[own_adam,own_sgd,scheduled,silent] checks=[step,reload]",
        "backend=silent_clips_high dtype=bf16 checks=[step]",
        "backend=adagrad checks=[grads,step]",
        "backend=late_gather layout=dp2_zero1 checks=[replicas,step]",
        "backend=[never_warm,skips_steps] checks=[step]",
        "backend=reloads_wrong_norm checks=[reload]",
        "backend=half_masters dtype=bf16 layout=dp2_zero2 checks=[step]",
        "model=mixtral backend=[asks_for_balance,piped_z_loss] checks=[grads]",
        "model=balanced_experts backend=piped_unbalanced layout=pp2 checks=[logits,loss]",
        "backend=said_tokens checks=[grads]",
        "model=balanced_experts backend=[megatron,megatron_stock] layout=dp2_ep2 checks=[loss,grads]",
        "model=balanced_experts backend=hf input=packed checks=[loss,grads]",
        "model=balanced_experts backend=[said_pooled,unbalanced,z_loss] checks=[grads]",
    ]
    return run_planted(cells, "--config-dir", folder, "--config-dir", "proofs/conf", "reload_layout=single")


@pytest.mark.parametrize(
    "backend",
    [
        "own_adam",
        "own_sgd",
        "scheduled",
        "silent",
        "late_gather",
        "megatron",
        "megatron_stock",
        "hf",
        "unbalanced",
        "z_loss",
        "asks_for_balance",
        "piped_unbalanced",
    ],
)
def test_what_is_declared_passes(run, backend):
    assert set(run.statuses(backend=backend).values()) == {"pass"}, run.stdout


@pytest.mark.parametrize(
    ("backend", "where", "cause"),
    [
        ("said_tokens", "model.layers.*", "this is the mean of microbatch means"),
        ("said_pooled", "*.mlp.gate.weight", "its gradient: .* times the floor"),
        ("silent_clips_high", "*.weight", r"the update of step1 is 1\.(0[5-9]|1)\d* × expected"),
        ("skips_steps", "*.weight", r"the update of step1 is (-?0|\S+e-\d\d) × expected"),
        ("reloads_wrong_norm", "", r"reloaded into single: the gradient norm is 1\.98.*gradient has 0\.99"),
    ],
)
def test_what_is_not_declared_fails(run, backend, where, cause):
    (row,) = run.select(backend=backend)
    assert row["status"] == "fail"
    assert fnmatch.fnmatchcase(row["where"], where)
    assert re.search(cause, row["reason"])


def test_what_the_truth_cannot_follow_is_unjudged_by_name(run):
    assert run.statuses(backend="adagrad") == {"grads": "pass", "step": "unjudged"}
    assert "optimizer Adagrad" in run.row("step", backend="adagrad")["reason"]
    assert "moe_z_loss_coeff" in run.row("grads", backend="piped_z_loss")["reason"]
    assert "bf16_master_weights_and_grads" in run.row("step", backend="half_masters")["reason"]


def test_steps_at_a_rate_of_zero_are_no_pass(run):
    assert run.statuses(backend="never_warm") == {"step": "error"}
    assert "raise steps=" in run.row("step", backend="never_warm")["reason"]


@pytest.mark.parametrize(
    "note",
    [
        "on megatron has a balancing loss with the coefficient 0.02, by Megatron's definition",
        "balanced_experts on unbalanced trains without the balancing loss",
        "mixtral on asks_for_balance has a balancing loss with the coefficient 0.001, by Hugging Face's",
        "own_sgd is judged as a mean of microbatch means",
        "On scheduled, `step` could have missed",
    ],
)
def test_the_report_says_what_it_followed(run, note):
    assert note in run.stdout


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ("extends: deepspeed\noptions: {optimizer: {type: Adamm}}", "Did you mean 'adam'?"),
        ("extends: deepspeed\noptions: {optimizer: {type: Adam, params: {esp: 1}}}", "Did you mean 'eps'?"),
        ("extends: deepspeed\noptions: {scheduler: {type: WarmupCosineLR}}", "total_num_steps is missing"),
        ("extends: megatron\noptions: {lr_decay_steps: 9}", "lr_decay_steps has no effect"),
    ],
)
def test_a_wrong_declaration_is_refused(run_matrix, write, fields, said):
    folder = write("backend/mine.yaml", fields).parents[1]
    run = run_matrix("--config-dir", folder, "backend=mine", "layout=single", "dry_run=true")
    assert run.code == 2
    assert said in run.stderr
