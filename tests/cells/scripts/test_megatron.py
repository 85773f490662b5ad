"""Scripts on megatron-core, each with habits that must pass or one mistake that must be named."""

import pytest

FLAGS = (
    "--model {model} --dtype {torch_dtype} --tp {tp} --pp {pp} --vp {vp} --ep {ep} --sp {sp} --zero {zero}"
)
MEANS = {"loss_mean": "microbatches"}


def loop(habits, **fields):
    return {"extends": "script_megatron", "script": f"scripts/megatron_loop.py {habits} {FLAGS}", **fields}


def first_problem(run, name):
    return next(row for row in run.select(backend=name) if row["status"] not in ("pass", "unsupported"))


def test_gradients_that_are_never_finalized_fail_under_sp(run_scripts):
    cell = "layout=tp2_sp checks=[grads]"
    run = run_scripts(
        {"finalized": (loop("means", **MEANS), cell), "unsummed": (loop("means,no_finalize", **MEANS), cell)}
    )
    assert run.statuses(backend="finalized") == {"grads": "pass"}, run.stdout
    row = run.row("grads", backend="unsummed")
    assert row["status"] == "fail"
    assert "norm" in row["where"]
    assert "not summed over the ranks" in row["reason"]


CORRECT = {
    "interleaved": (loop("plain"), "layout=pp2_vp2 dtype=bf16"),
    "as_megatron_lm": (loop("tokens_on_first_stage,frees_outputs,dropout,recomputes,loads"), "layout=pp2"),
    "overlaps": (loop("overlaps"), "layout=dp2_zero1 dtype=bf16"),
    "masks_padding": (loop("masks_padding"), "layout=tp2 dtype=fp16"),
    "torch_adam": (loop("torch_adam,means", **MEANS), "layout=tp2"),
    "balances": (loop("balances", balancing_loss="per_layer"), "model=mixtral layout=dp2_ep2"),
    "with_moments": (loop("with_moments"), "model=mixtral layout=dp2_zero1"),
    "saving": (loop("saving", resume_with="resume"), "layout=pp2"),
    "tied": (loop("own_sizes,means", **MEANS), "model=own layout=pp2"),
}
# The first check that does not pass, its status, and words of its place and of its reason.
WRONG = {
    "wrong_rope": (loop("wrong_rope"), "dtype=bf16", "weights", "fail", "rotary_base", "rotary_base=10000,"),
    "stacks_qkv": (loop("loads,stacks_qkv"), "", "weights", "fail", "q_proj", "differs from the source"),
    "wrong_prefix": (loop("loads,wrong_prefix"), "", "weights", "fail", "embed", "differs from the source"),
    "reads_first": (
        loop("plain") | {"script": f"scripts/megatron_reads_first.py plain {FLAGS}"},
        "checks=[weights]",
        *("weights", "fail", "embed", "differs from the source"),
    ),
    "untied_gradients": (
        loop("own_sizes,means,no_finalize", **MEANS),
        "model=own layout=pp2",
        *("grads", "fail", "embed_tokens", "not summed over the ranks"),
    ),
    "undeclared_means": (loop("means"), "", "loss", "fail", "", "the mean of microbatch means"),
    "no_moments": (loop("saving,loses_moments", resume_with="resume"), "", "reload", "fail", "", "moments"),
    "wider": (loop("wider"), "", "weights", "unjudged", "", "ffn_hidden_size=128 for 96"),
    "undeclared_balance": (loop("balances"), "model=mixtral", "weights", "unjudged", "", "per_layer"),
}


@pytest.fixture(scope="module")
def run(run_scripts):
    return run_scripts(CORRECT | WRONG)


@pytest.mark.trainers
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_script_passes(run, name):
    statuses = run.statuses(backend=name)
    assert statuses.pop("reload") == ("pass" if name == "saving" else "unsupported"), run.stdout
    assert statuses.pop("replicas") in ("pass", "unsupported"), run.stdout
    assert set(statuses.values()) == {"pass"}, run.stdout


@pytest.mark.trainers
@pytest.mark.parametrize("name", WRONG)
def test_a_mistake_is_named(run, name):
    check, status, where, reason = WRONG[name][2:]
    row = first_problem(run, name)
    assert (row["check"], row["status"]) == (check, status), run.stdout
    assert where in (row["where"] or "")
    assert reason in row["reason"]
