"""Losses that are no plain cross entropy: each is recognised, and a mistake in it is named."""

import re

import pytest

from tests.conftest import ROOT


def loop(flags):
    return {"script": f"scripts/regularised.py {{model}} {{torch_dtype}} {flags}"}


def policy(words, objective):
    return {"script": f"scripts/policy_loop.py {{model}} {{torch_dtype}} {words}", "objective": objective}


def example(name, flags):
    usual = "--model {model} --bf16 {bf16} --learning_rate 1e-3 --per_device_train_batch_size 4"
    return {"script": f"{ROOT}/conf/scripts/train_{name}.py {usual} {flags}"}


def grpo(words):
    return f"grpo_sampler.py {{model}} {words} --bf16 {{bf16}}"


FUNCTION = "scripts.policy_objective.loss"
EVERY_DPO = (
    "--loss_type sigmoid sigmoid_norm hinge ipo robust bco_pair nca_pair sppo_hard apo_zero apo_down sft "
    "--loss_weights 1 2 0.5 0.1 1 1 1 0.01 1 2 0.1 --label_smoothing 0.1 --beta 0.3"
)
SEQUENCES = (
    "--loss_type grpo --importance_sampling_level sequence --num_iterations 2 --epsilon 0.05 --beta 0.1 "
    "--vllm_importance_sampling_mode sequence_mask --vllm_importance_sampling_clip_max 1.1"
)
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
    "weighs": (grpo("plain"), "dtype=bf16", "pass", "with the sampler's importance weights"),
    "drops_weights": (grpo("drops_weights"), "dtype=bf16", "fail", "importance weights are left out"),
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
    "swapped_terms": (loop("--smoothing 0.9"), "", "unjudged", "does not recognise"),
    "summed_z": (loop("--z 0.05"), "", "unjudged", "does not recognise"),
    "entropy": (loop("--smoothing 0.1 --entropy 0.01"), "", "unjudged", "does not recognise"),
    "trainer_smooths": (SMOOTHING_TRAINER, "dtype=bf16", "pass", "with label smoothing of 0.1."),
    "model_smooths": (
        "with_trainer.py {model} model_smooths --bf16",
        "dtype=bf16",
        "pass",
        "smoothing of 0.1.",
    ),
    "sequences": (
        grpo(f"plain {SEQUENCES}"),
        "",
        "pass",
        "GRPO (grpo) with beta 0.1, clipped to [0.95, 1.05]",
    ),
    "bnpo": (grpo("plain --loss_type bnpo --num_iterations 3 --delta 1.3"), "", "pass", "GRPO (bnpo)"),
    "dr_grpo": (grpo("plain --loss_type dr_grpo --temperature 0.7"), "", "pass", "GRPO (dr_grpo)"),
    "long_rollout": (grpo("plain --steps_per_generation 4"), "", "pass", "GRPO (dapo)"),
    "cispo": (
        grpo("plain --loss_type cispo --temperature 0.7"),
        "",
        "unjudged",
        "no formula for GRPO's loss_type=cispo",
    ),
    "squares": (grpo("squares"), "", "unjudged", "which the trainer's settings declare"),
    "no_reward": (grpo("no_reward"), "", "unjudged", "every advantage of step 1 is 0"),
    "entropy_bonus": (
        {"script": f"scripts/{grpo('plain --entropy_coef 0.1')}", "objective": "recorded"},
        "",
        "pass",
        "takes its word",
    ),
    "every_dpo": (example("dpo", EVERY_DPO), "", "pass", "DPO (sigmoid + sigmoid_norm + hinge"),
    "dpo_lora": (example("dpo", "--lora_r 4"), "dtype=bf16", "pass", "DPO (sigmoid) with beta 0.1"),
    "dft": (
        example("sft", "--loss_type dft --gradient_accumulation_steps 2"),
        "",
        "pass",
        "recognised as DFT",
    ),
    "rewards": (
        "reward_pairs.py {model} --bf16 {bf16} --learning_rate 1e-3 --center_rewards_coefficient 0.01",
        "dtype=bf16",
        "pass",
        "loss of pairs, centred by 0.01",
    ),
    "function": (policy("", FUNCTION), "", "pass", ""),
    "function_differs": (policy("drops_weights", FUNCTION), "", "fail", "times the floor"),
    "penalty": (policy("penalty", "recorded"), "", "pass", "takes its word"),
    "divides_later": (policy("divides_later", "recorded"), "", "pass", "takes its word"),
    "balances": (policy("balances", "recorded"), "model=mixtral", "pass", "takes its word"),
    "inner_penalty": (policy("inner_penalty", "recorded"), "", "unjudged", "a layer within the model"),
}
# No logits are made, so `loss` has nothing to compare.
OWN_HEAD = {
    "own_head": (policy("own_head", "recorded"), "dtype=bf16"),
    "own_head_flips": (policy("own_head flips_one", "recorded"), "dtype=bf16"),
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


@pytest.mark.trainers
def test_a_fault_behind_a_loss_on_the_hidden_states_is_found(run_scripts):
    run = run_scripts(OWN_HEAD, "checks=[loss,grads,step]")
    assert run.statuses(backend="own_head") == {"loss": "unsupported", "grads": "pass", "step": "pass"}
    row = run.row("grads", backend="own_head_flips")
    assert (row["status"], row["where"]) == ("fail", "model.layers.0.mlp.up_proj.weight")
    assert float(re.search(r"(\S+) × expected", row["reason"])[1]) == pytest.approx(-1, abs=0.02)


@pytest.mark.trainers
def test_a_recorded_loss_does_not_excuse_a_factor_on_the_gradients(run_scripts):
    row = run_scripts({"triples": (policy("triples", "recorded"), "")}, "checks=[grads]").row("grads")
    assert row["status"] == "fail" and "3 × expected" in row["reason"]
