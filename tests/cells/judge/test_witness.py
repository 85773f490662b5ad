"""A pass has witnessed the cell's layout and dtype, whichever checks ran."""

import pytest

PROOFS = "--config-dir", "proofs/conf"


@pytest.fixture(scope="module")
def run(run_planted):
    cells = [
        "backend=unsplit layout=[single,tp2,pp2] checks=[logits]",
        "backend=unsplit model=llama layout=tp2 checks=[logits]",  # its queries are as wide as half the head
        "backend=ignores_dp layout=tp2_dp2 checks=[logits]",
        "backend=runs_stage_one layout=dp2_zero2 checks=[grads]",
        "backend=computes_in_fp32 dtype=[fp32,bf16] checks=[logits]",
        "backend=ignores_layout layout=[tp2,dp2,dp2_zero3] checks=[grads]",
        "backend=autocasts_to_fp16 dtype=bf16 checks=[weights]",
        "backend=hf layout=tp2 dtype=bf16 checks=[grads]",
        "backend=deepspeed layout=dp2_zero2 checks=[logits]",
    ]
    return run_planted(cells, *PROOFS)


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        (
            {"backend": "unsplit", "layout": "tp2", "model": "qwen2"},
            "rank 0 runs the whole model, though tp2",
        ),
        ({"backend": "unsplit", "model": "llama"}, "rank 0 runs the whole model, though tp2"),
        ({"backend": "ignores_dp"}, "2 ranks compute the same token"),
        ({"backend": "runs_stage_one"}, "runs ZeRO stage 1, though the cell says dp2_zero2"),
        ({"backend": "unsplit", "layout": "pp2"}, "rank 0 runs the whole model, though pp2 splits it"),
        ({"backend": "computes_in_fp32", "dtype": "bf16"}, "computes in float32, though the cell says bf16"),
        ({"backend": "autocasts_to_fp16"}, "computes in float16, though the cell says bf16"),
        ({"backend": "ignores_layout", "layout": "tp2"}, "rank 0 holds all of it"),
        ({"backend": "ignores_layout", "layout": "dp2"}, "2 ranks compute the same token"),
        ({"backend": "ignores_layout", "layout": "dp2_zero3"}, "2 ranks hold the same elements"),
    ],
)
def test_right_numbers_from_another_cell_fail(run, cell, said):
    (row,) = run.select(**cell)
    assert row["status"] == "fail"
    assert said in row["reason"]


@pytest.mark.parametrize(
    "cell",
    [
        {"backend": "unsplit", "layout": "single"},
        {"backend": "computes_in_fp32", "dtype": "fp32"},
        {"backend": "hf"},
        {"backend": "deepspeed"},
    ],
)
def test_a_cell_that_is_what_it_says_passes(run, cell):
    assert set(run.statuses(**cell).values()) == {"pass"}


def test_what_was_not_seen_is_listed(run):
    assert "Not witnessed on deepspeed: zero2" in run.stdout
    assert "Not witnessed on hf" not in run.stdout
