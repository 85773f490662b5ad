"""The shipped sweeps, on the real engines."""

from collections import Counter

import pytest

from reports.table import COLUMNS

FORWARD = "checks=[weights,layers,logits]"


@pytest.fixture(scope="module")
def qwen2(run_matrix):
    return run_matrix("+sweep=qwen2", env={"HF_HUB_OFFLINE": "1"})


def test_qwen2_passes_without_a_network(qwen2):
    assert qwen2.code == 0, qwen2.stdout
    assert list(qwen2.rows[0]) == list(COLUMNS)
    assert len(qwen2.rows) == 45 * 8
    assert Counter(row["status"] for row in qwen2.select(check="logits")) == {"pass": 36, "unsupported": 9}


def test_qwen2_meets_only_the_known_faults(qwen2):
    found = {
        (row["backend"], row["dtype"], row["layout"], row["check"]) for row in qwen2.select(status="xfail")
    }
    whole = ["single", "tp2", "dp2"]
    assert found == {
        ("deepspeed", "fp32", "pp2", "step"),
        ("deepspeed", "fp16", "pp2", "reload"),
        *(("deepspeed", "bf16", layout, "step") for layout in whole),
        *(("deepspeed", "fp16", layout, check) for layout in [*whole, "pp2"] for check in ("grads", "step")),
    }


def test_the_report_says_what_ran(qwen2):
    markdown = (qwen2.out / "parity.md").read_text()
    for phrase in ("is a miniature", "ran on the CPU", "What the dtype alone costs", "megatron-core 0."):
        assert phrase in markdown
    result = qwen2.result(backend="megatron", dtype="bf16", layout="tp2")
    assert result["engine"] == {"layer_spec": "local", "attention": "DotProductAttention"}
    assert 1e-4 < result["dtype_cost"]["mean_abs"] < result["dtype_cost"]["max_abs"] < 1


def test_real_weights_through_the_chat_template(run_matrix):
    run = run_matrix("+sweep=smollm2", "dtype=fp32", FORWARD)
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
