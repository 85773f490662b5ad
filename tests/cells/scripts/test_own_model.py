"""Scripts with a model class of their own, in each layout: habits that pass, and faults that are named."""

import pytest

OWN = "own.py {torch_dtype} {tp} {dp} {cp} {ep} "
STAGES = "stages.py {pp} "
CALLS = "own_calls.py "
# Each fault has the check that fails first, its place, and words of its reason.
FAULTS = {
    "peeks": (OWN + "peeks", "", "layers", "h.0.attn", "depends on later tokens, 1 token ahead"),
    "half_backward": (OWN + "half_backward", "", "grads", "h.1.mlp.up.bias", "0.5 × a finite difference"),
    "unreduced_norm": (OWN + "unreduced_norm", "layout=tp2", "grads", "q_norm", "not summed over"),
}
TWINS = {"own_plain": (OWN, ""), "own_tp": (OWN, "layout=tp2")}
MORE_FAULTS = {
    "detaches_late": (CALLS + "detaches_late", "", "grads", "blocks.1.qkv.weight", "a finite difference"),
    "mask_peeks": (CALLS + "mask_peeks", "", "layers", "blocks.0", "times the floor"),
    "only_shards": (OWN + "ignores_tp fsdp2", "layout=tp2_dp2", "weights", "h", "no weight is split"),
    "undivided_stages": (STAGES + "undivided", "layout=pp2", "loss", "", "the number of accumulation steps"),
    "unsummed_tie": (STAGES + "tied unsummed", "layout=pp2", "grads", "embedding.weight", ""),
    "batch_statistics": (OWN + "batch_statistics", "", "layers", "h.0.mlp", "depends on the other rows"),
    "own_seed": (OWN + "own_seed", "layout=dp2", "weights", "wte.weight", "start from different values"),
    "own_data": (OWN + "own_data", "layout=tp2", "weights", "", "2 different batches, where tp2 has 1"),
    "ignores_tp": (OWN + "ignores_tp", "layout=tp2", "weights", "h", "no weight is split"),
    "local_attention": (OWN + "local_attention", "layout=cp2", "layers", "h.0.attn", "times the floor"),
    "undivided_experts": (
        OWN + "experts undivided_experts",
        "layout=dp2_ep2",
        "grads",
        "experts",
        "2 × expected",
    ),
}
MORE_TWINS = {
    "functional": (CALLS, ""),
    "causal_mask": (CALLS + "causal_mask", ""),
    "own_zero3": (CALLS + "zero3", "layout=dp2_zero3"),
    "own_habits": (OWN + "recomputes chunks", "layout=dp2 dtype=bf16"),
    "own_cp": (OWN, "layout=dp2_cp2"),
    "torch_cp": (OWN + "torch_shards", "layout=cp2"),
    "own_sp": (OWN + "sp", "layout=tp2_sp"),
    "tied_stages": (STAGES + "tied", "layout=pp2"),
    "interleaved": (STAGES + "interleaves", "layout=pp2_vp2"),
    "own_ep": (OWN + "experts", "layout=dp2_ep2"),
    "flat": (OWN + "fsdp1", "layout=dp2_zero3"),
    "flat_with_views": (OWN + "fsdp1 orig_params", "layout=dp2_zero3 dtype=bf16"),
}
UNJUDGED = {
    "window": (CALLS + "window", "", "hides earlier tokens"),
    "anneals": (CALLS + "anneals", "", "argument temperature changes"),
    "sequence_first": (CALLS + "sequence_first", "", "give it [rows, length]"),
    "routed": (OWN + "experts", "dtype=bf16", "use fp32"),
    "renumbered": (STAGES + "renumbers", "layout=pp2", "must keep the names"),
}


def of_own_model(cases):
    return {name: (script, f"model=own {cell}") for name, (script, cell, *_) in cases.items()}


def cases(usual, more):
    return [*usual, *(pytest.param(name, marks=pytest.mark.trainers) for name in more)]


@pytest.fixture(scope="module")
def usual(run_scripts):
    return run_scripts(of_own_model(FAULTS | TWINS) | {"not_named": (OWN, "")})


@pytest.fixture(scope="module")
def more(run_scripts):
    return run_scripts(of_own_model(MORE_FAULTS | MORE_TWINS | UNJUDGED))


@pytest.mark.parametrize("name", cases(TWINS, MORE_TWINS))
def test_a_correct_script_passes(request, name):
    run = request.getfixturevalue("usual" if name in TWINS else "more")
    statuses = run.statuses(backend=name)
    judged = [statuses[check] for check in ("weights", "layers", "logits", "loss", "grads", "step")]
    assert judged == ["pass"] * 6, run.select(backend=name)
    assert set(statuses.values()) == {"pass", "unsupported"}, run.select(backend=name)


@pytest.mark.parametrize("name", cases(FAULTS, MORE_FAULTS))
def test_a_fault_is_named(request, name):
    run = request.getfixturevalue("usual" if name in FAULTS else "more")
    *_, check, where, words = (FAULTS | MORE_FAULTS)[name]
    first = next((row for row in run.select(backend=name) if row["status"] != "pass"), {})
    assert (first.get("check"), first.get("status")) == (check, "fail"), first
    assert where in first["where"] and words in first["reason"], first


def test_a_model_that_is_not_the_cells_stops_the_script_and_offers_own(usual):
    row = usual.row("grads", backend="not_named")
    assert row["status"] == "unjudged" and "give model=own" in row["reason"]


@pytest.mark.trainers
@pytest.mark.parametrize("name", UNJUDGED)
def test_what_cannot_be_followed_is_not_blamed(more, name):
    row = more.row("grads", backend=name)
    assert row["status"] == "unjudged" and UNJUDGED[name][-1] in row["reason"], row


@pytest.mark.trainers
def test_the_default_eps_of_a_norm_does_not_widen_the_floor(more):
    assert float(more.row("logits", backend="functional")["floor"]) < 2e-6
