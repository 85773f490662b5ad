"""The forward checks can fail, and say where."""

import pytest
from safetensors.torch import load_file


@pytest.fixture(scope="module")
def run(run_planted):
    cells = [
        "backend=[wrong_theta,dropped_bias,nudged,not_finite,hf]",
        "backend=ignores_layout layout=[tp2,dp2]",
        "backend=one_bad_copy layout=tp2",
        "backend=misroutes model=mixtral dtype=bf16",
        "backend=one_column dtype=bf16",
    ]
    entries = [
        "{backend:not_finite,check:[weights,layers],reason:accepted,max_error:1e9}",
        "{backend:not_finite,check:logits,reason:accepted,max_error:1,covers_nan:true}",
        "{backend:nudged,check:layers,reason:accepted,max_error:1e-4}",
        "{backend:wrong_theta,check:logits,reason:accepted,max_error:10}",
    ]
    expect = f"sweep.expect=[{','.join(entries)}]"
    return run_planted(
        cells, "--config-dir", "proofs/conf", "checks=[weights,layers,logits]", "dump=true", expect
    )


def test_a_fault_fails_the_run_and_the_correct_cell_still_passes(run):
    assert run.code == 1
    assert set(run.statuses(backend="hf").values()) == {"pass"}


@pytest.mark.parametrize(
    ("backend", "check", "where", "cause"),
    [
        ("wrong_theta", "layers", "model.layers.0.self_attn", "times the floor"),
        ("dropped_bias", "weights", "model.layers.0.self_attn.q_proj.bias", "differs from the source"),
        ("dropped_bias", "layers", "model.layers.0.self_attn", "times the floor"),
        ("nudged", "layers", "model.layers.2.mlp", "times the floor"),
        ("nudged", "logits", "lm_head", "times the floor"),
        ("not_finite", "layers", "model.norm", "NaN or infinity"),
        ("one_bad_copy", "logits", "lm_head", "the worst position"),
        ("misroutes", "layers", "model.layers.3.mlp.gate", "goes to an expert that scores"),
        ("misroutes", "logits", "model.layers.3.mlp.gate", "goes to an expert that scores"),
    ],
)
def test_fault_is_named(run, backend, check, where, cause):
    row = run.row(check, backend=backend)
    assert (row["status"], row["where"]) == ("fail", where)
    assert cause in row["reason"]


def test_ignoring_tp_fails_though_every_number_is_right(run):
    weights = run.row("weights", backend="ignores_layout", layout="tp2")
    assert (weights["status"], weights["where"]) == ("fail", "model.layers.0.self_attn.q_proj.weight")
    assert run.row("logits", backend="ignores_layout", layout="tp2")["status"] == "pass"


def test_one_wrong_column_fails_where_each_position_as_a_whole_would_pass(run):
    row = run.row("logits", backend="one_column")
    assert (row["status"], row["reason"].split(":")[0]) == ("fail", "column 2")


def test_ignoring_dp_fails(run):
    logits = run.row("logits", backend="ignores_layout", layout="dp2")
    assert logits["status"] == "fail"
    assert "2 ranks compute the same token" in logits["reason"]


def test_expect_is_strict_and_covers_no_more_than_it_says(run):
    assert run.statuses(backend="wrong_theta") == {"weights": "pass", "layers": "fail", "logits": "xfail"}
    assert "is above its max_error" in run.row("layers", backend="nudged")["reason"]
    assert "covers_nan" in run.row("layers", backend="not_finite")["reason"]
    assert run.statuses(backend="not_finite") == {"weights": "xpass", "layers": "fail", "logits": "xfail"}


def test_markdown_gives_the_place_and_the_command(run):
    markdown = (run.out / "parity.md").read_text()
    assert "**layers** fail at `model.layers.2.mlp`" in markdown
    assert "--config-dir proofs/conf model=qwen2 dtype=fp32 layout=single backend=nudged" in markdown


def test_dump_keeps_both_sides_at_the_first_divergence(run):
    tensors = load_file(
        run.out / "cells" / run.row("layers", backend="nudged")["cell"] / "dump/layers.safetensors"
    )
    assert (tensors["cell"].norm() / tensors["truth"].norm()).item() == pytest.approx(1.005, abs=1e-5)
