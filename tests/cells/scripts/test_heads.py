"""Scripts that wrap a transformers model, give it another head or vocabulary, or train another beside it."""

import pytest

pytestmark = pytest.mark.trainers

HEADS = "heads.py {model} {torch_dtype} "
REWARD = {"script": f"scripts/{HEADS}reward", "objective": "recorded"}
CORRECT = {
    "multimodal": (HEADS + "multimodal", "model=gemma3_text"),
    "reward": (REWARD, "layout=dp2"),
    "reward_bf16": (REWARD, "dtype=bf16"),
    "resized": (HEADS + "resized", "layout=dp2 dtype=bf16"),
    "reference": (HEADS + "reference", ""),
    "critic": ({"script": f"scripts/{HEADS}critic", "ignore_critic": True}, ""),
    "hf_fsdp1": (HEADS + "fsdp1", "layout=dp2_zero3"),
    "hf_tp": (HEADS + "tp", "layout=tp2"),
}
HALVED = "grads", "model.layers.1.mlp.down_proj.weight", "0.5 × expected"
WRONG = {
    "redrawn": (
        HEADS + "resized redrawn",
        "",
        "weights",
        "model.embed_tokens.weight",
        "differs from the source",
    ),
    "wrong_reward": (REWARD | {"script": f"scripts/{HEADS}reward halved"}, "", *HALVED),
    "wrong_beside_critic": ({"script": f"scripts/{HEADS}critic halved", "ignore_critic": True}, "", *HALVED),
}


@pytest.fixture(scope="module")
def run(run_scripts):
    return run_scripts(CORRECT | WRONG | {"undeclared_critic": (HEADS + "critic", "")})


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_script_passes(run, name):
    statuses = run.statuses(backend=name)
    judged = [statuses[check] for check in ("weights", "layers", "logits", "loss", "grads", "step")]
    assert judged == ["pass"] * 6, run.select(backend=name)
    assert set(statuses.values()) == {"pass", "unsupported"}, run.select(backend=name)


@pytest.mark.parametrize("name", WRONG)
def test_a_fault_is_named(run, name):
    *_, check, where, words = WRONG[name]
    first = next((row for row in run.select(backend=name) if row["status"] != "pass"), {})
    assert (first.get("check"), first.get("status"), first.get("where")) == (check, "fail", where), first
    assert words in first["reason"], first


def test_a_critic_is_named_as_not_judged(run):
    assert "critic trains a second model" in run.stdout


@pytest.mark.parametrize("check", ["loss", "grads", "step"])
def test_a_critic_leaves_the_training_unjudged_until_the_file_ignores_it(run, check):
    row = run.row(check, backend="undeclared_critic")
    assert row["status"] == "unjudged"
    assert "`ignore_critic: true`" in row["reason"]
    assert run.statuses(backend="undeclared_critic")["logits"] == "pass"
