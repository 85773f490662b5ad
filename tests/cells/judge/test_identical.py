import pytest

PATCHES = ["by_two", "by_three", "by_three_on_rank_one", "gradient_by_three", "follow_the_hash_seed", "crash"]


@pytest.fixture(scope="module")
def run(run_planted, backend_folder):
    files = {
        name: {"extends": "hf", "patches": {"after_build": [f"planted_bits.{name}"]}} for name in PATCHES
    }
    folder = backend_folder(files)
    return lambda cells, *arguments: run_planted(cells, "--config-dir", folder, *arguments)


@pytest.fixture(scope="module")
def against_hf(run):
    cells = [
        "backend=[by_two,by_three] checks=[logits]",
        "backend=by_two layout=dp2",
        "backend=by_three_on_rank_one layout=tp2 checks=[logits]",
        "backend=gradient_by_three checks=[logits,grads]",
        "backend=crash checks=[logits]",
        "backend=deepspeed layout=dp2_zero3 checks=[weights,logits]",
        "backend=megatron layout=pp2 checks=[logits]",
    ]
    return run(cells, "against=hf")


def test_a_change_that_rounds_alike_is_identical(against_hf):
    assert against_hf.statuses(backend="by_two", layout="single") == {"logits": "pass", "identical": "pass"}
    statuses = against_hf.statuses(backend="by_two", layout="dp2")
    assert len(statuses) == 9
    assert set(statuses.values()) == {"pass"}


@pytest.mark.parametrize(
    ("backend", "where"),
    [
        ("by_three", "model.layers.2.mlp"),
        ("by_three_on_rank_one", "model.layers.2.mlp"),
        ("gradient_by_three", "model.layers.1.mlp.up_proj.weight"),
    ],
)
def test_a_last_bit_fails_at_its_tensor_and_nowhere_else(against_hf, backend, where):
    failed = against_hf.select(backend=backend, status="fail")
    assert [(row["check"], row["where"]) for row in failed] == [("identical", where)]
    assert 0 < float(failed[0]["max_abs"]) < 1e-5
    assert "against=hf" in against_hf.result(backend=backend)["rerun"]


def test_engines_that_shard_differently_are_compared_as_wholes(against_hf):
    assert against_hf.row("identical", backend="deepspeed")["status"] == "pass"


def test_what_one_side_did_not_run_is_no_pass(against_hf):
    assert against_hf.row("identical", backend="crash")["status"] == "error"
    row = against_hf.row("identical", backend="megatron")
    assert (row["status"], row["reason"]) == ("unsupported", "on hf, the cell is not supported: hf has no pp")


def test_against_itself_it_sees_what_differs_between_processes(run):
    done = run(["backend=follow_the_hash_seed checks=[logits]"], "against=follow_the_hash_seed")
    assert done.statuses() == {"logits": "pass", "identical": "fail"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["checks=[identical]"], "Add against=BACKEND"),
        (["against=hff"], "against: Unknown backend 'hff'. Did you mean 'hf'?"),
        (["against=megatron_options"], "has several rows. Name one"),
    ],
)
def test_a_wrong_request_is_refused(run_matrix, arguments, message):
    done = run_matrix("backend=hf", "dry_run=true", *arguments)
    assert done.code == 2
    assert message in done.stderr


def test_without_makes_no_difference_of_its_own(plan_cell, backend_folder):
    base = {"extends": "hf", "options": {"attn_implementation": "eager"}}
    folder = backend_folder({"base": base, "ours": {"extends": "base"}})
    cell = plan_cell(
        "--config-dir", str(folder), "backend=ours", "against=base", "without=attn_implementation"
    )
    assert cell.backend.options == cell.twin.backend.options == {}
