"""The shipped sweeps, on the real engines."""

from collections import Counter

import pytest

from matrix.config.files.paths import ROOT
from matrix.support_table import support_table
from reports.formats.table import COLUMNS

FORWARD = "checks=[weights,layers,logits]"


@pytest.fixture(scope="module")
def pairs(run_matrix):
    return run_matrix("+sweep=qwen2", "sweep.cover=pairs")


@pytest.fixture(scope="module")
def whole(run_matrix):
    return run_matrix("+sweep=qwen2", env={"HF_HUB_OFFLINE": "1"})


@pytest.fixture(params=["pairs", pytest.param("whole", marks=pytest.mark.slow)])
def qwen2(request):
    return request.getfixturevalue(request.param)


def test_qwen2_passes_without_a_network(qwen2):
    assert qwen2.code == 0, qwen2.stdout
    assert list(qwen2.rows[0]) == list(COLUMNS)
    assert {row["status"] for row in qwen2.select(check="logits")} - {"unsupported"} == {"pass"}


@pytest.mark.slow
def test_qwen2_runs_every_cell_that_is_supported(whole):
    assert len(whole.rows) == 45 * 8
    assert Counter(row["status"] for row in whole.select(check="logits")) == {"pass": 36, "unsupported": 9}


def test_qwen2_meets_only_the_known_faults(qwen2):
    found = {
        (row["backend"], row["dtype"], row["layout"], row["check"]) for row in qwen2.select(status="xfail")
    }
    unpiped = ["single", "tp2", "dp2"]
    known = {
        ("deepspeed", "fp32", "pp2", "step"),
        ("deepspeed", "fp16", "pp2", "reload"),
        *(("deepspeed", "bf16", layout, "step") for layout in unpiped),
        *(
            ("deepspeed", "fp16", layout, check)
            for layout in [*unpiped, "pp2"]
            for check in ("grads", "step")
        ),
    }
    ran = {(row["backend"], row["dtype"], row["layout"], row["check"]) for row in qwen2.rows}
    assert found == known & ran
    assert found


def test_the_report_says_what_ran(qwen2):
    markdown = (qwen2.out / "parity.md").read_text()
    for phrase in ("is a miniature", "ran on the CPU", "What the dtype alone costs", "megatron-core 0."):
        assert phrase in markdown
    result = qwen2.result(cell=qwen2.select(backend="megatron", dtype="bf16")[0]["cell"])
    assert result["engine"] == {"layer_spec": "local", "attention": "DotProductAttention"}
    assert 1e-4 < result["dtype_cost"]["mean_abs"] < result["dtype_cost"]["max_abs"] < 1


@pytest.mark.slow
def test_real_weights_through_the_chat_template(run_matrix):
    run = run_matrix("+sweep=smollm2", "dtype=fp32", FORWARD, own_process=True)
    assert run.code == 0, run.stdout + run.stderr
    assert Counter(row["status"] for row in run.rows) == {"pass": 9, "unsupported": 3}
    assert "9 heads do not divide" in run.row("logits", layout="tp2")["reason"]


@pytest.mark.parametrize(
    ("arguments", "verdict"),
    [(["layout=pp2"], "nothing was measured"), (["checks=[logits,replicas]"], "replicas was asked for")],
)
def test_measuring_less_than_was_asked_exits_2_with_reports(run_matrix, arguments, verdict):
    run = run_matrix("backend=hf", *arguments)
    assert run.code == 2
    assert verdict in (run.out / "parity.md").read_text()


def test_the_unsupported_cells_of_the_full_sweep_cannot_grow_unseen(run_matrix):
    run = run_matrix("+sweep=full", "dry_run=true")
    assert run.code == 0
    listing = run.stdout
    assert "unjudged" not in listing
    lines = [line.split() for line in listing.splitlines()]
    assert {tuple(words[:4]) for words in lines if "unsupported:" in words} == {
        *(
            ("qwen2", dtype, *cell)
            for dtype in ("fp32", "bf16", "fp16")
            for cell in [("pp2", "hf"), ("tp2_pp2", "hf"), ("tp2_pp2", "deepspeed")]
        ),
        ("qwen2", "fp32", "dp2_zero1", "hf"),
        ("qwen2", "fp32", "dp2_zero3", "megatron"),
    }
    in_part = {" ".join(words[words.index("(not") :][:5]) for words in lines if "(not" in words}
    assert in_part == {"(not replicas: nothing is replicated"}


def test_the_docs_have_the_support_table_of_the_code():
    assert support_table() in (ROOT / "docs" / "models.md").read_text()
