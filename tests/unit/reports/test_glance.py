"""Failures by cause, and the first screen."""

import itertools

import pytest

from reports import glance
from reports.report import Report
from runners.cell import cell_id
from runners.result import Axes, CellResult, CheckResult

PASSING = {"layers": "pass", "grads": "pass", "step": "pass"}


def cell(model="qwen3", layout="single", dtype="fp32", backend="megatron", where="", reason="", **statuses):
    axes = Axes(model=model, dtype=dtype, layout=layout, backend=backend, input="random")
    checks = [
        CheckResult(check=name, status=status, where=where, reason=reason)
        for name, status in (PASSING | statuses).items()
    ]
    return CellResult(id=cell_id(axes), axes=axes, checks=checks, rerun=f"{model} {layout} {dtype}")


def sweep(fault):
    points = itertools.product(
        ["qwen2", "qwen3"], ["tp2_pp2", "tp2", "tp4", "pp2", "single"], ["bf16", "fp32"]
    )
    return Report("", [cell(*point, **fault(*point)) for point in points])


def test_one_cause_is_one_entry_with_what_its_cells_share_and_one_command():
    def fault(model, layout, dtype):
        where, reason = (
            f"model.layers.{len(layout)}.k_norm.weight",
            f"its gradient: {len(layout)}.5e+03 times the floor",
        )
        return (
            {"grads": "fail", "where": where, "reason": reason} if model == "qwen3" and "tp" in layout else {}
        )

    (cause,) = sweep(fault).causes
    assert cause.title == "every tp cell of qwen3 (6), at model.layers.*.k_norm.weight"
    assert cause.example.rerun == "qwen3 tp2 fp32"


def test_every_is_said_only_if_no_such_cell_passes():
    def fault(model, layout, dtype):
        is_hit = "tp" in layout and (model, layout, dtype) != ("qwen2", "tp4", "fp32")
        return {"grads": "error", "reason": f"ranks, rank {len(layout)}: size {len(dtype)}"} if is_hit else {}

    assert [cause.title for cause in sweep(fault).causes] == ["11 of the 12 tp cells"]


def test_another_place_check_or_diagnosis_is_another_cause():
    failures = [
        {"grads": "fail", "where": "a", "reason": "9 times the floor"},
        {"grads": "fail", "where": "b", "reason": "9 times the floor"},
        {"layers": "fail", "where": "a", "reason": "9 times the floor"},
        {"grads": "fail", "where": "a", "reason": "9 times the floor; the gradient is not reduced"},
    ]
    assert len(Report("", [cell(f"m{n}", **each) for n, each in enumerate(failures)]).causes) == 4


@pytest.mark.parametrize(
    ("statuses", "start"),
    [
        ([{}, dict.fromkeys(PASSING, "unsupported")], "Yes, as far as it was measured. 1 cell passed with"),
        ([{}, {"step": "xfail"}], "Only on some cells. 1 cell showed a known fault"),
        ([{}, {"step": "skip"}], "Only on some cells. 1 cell did not measure"),
        ([{}, dict.fromkeys(PASSING, "skip")], "Only on some cells."),
        ([{}, dict.fromkeys(PASSING, "missing")], "Only on some cells. 1 cell ended without"),
        ([{}, dict.fromkeys(PASSING, "unjudged")], "Only on some cells. 1 cell had checks that matrix could"),
        ([{"layers": "unjudged"}], "This run does not say."),
        ([{"step": "xfail"}], "No."),
        ([{"step": "timeout"}], "This run does not say."),
        ([{"step": "xpass"}], "This run does not say."),
        ([{"layers": "fail"}], "No."),
        ([{"grads": "skip", "step": "skip"}], "This run does not say."),
    ],
)
def test_it_says_yes_only_where_training_was_measured(statuses, start):
    assert glance.answer(Report("", [cell(f"m{n}", **each) for n, each in enumerate(statuses)])).startswith(
        start
    )


def test_it_lists_what_has_no_verdict():
    cells = [
        cell("a", grads="skip"),
        cell("b", **dict.fromkeys(PASSING, "unsupported")),
        cell("c", step="unsupported"),
    ]
    assert glance.gaps(Report("", cells)) == [
        "Skipped on this machine: grads in 1 cell.",
        "Unsupported: 1 cell, step in 1 cell.",
    ]


def test_a_cell_that_crashed_is_not_also_counted_as_unsupported():
    report = Report("", [cell(layers="unsupported", grads="error", step="error")])
    assert glance.gaps(report) == ["Ended in an error: 1 cell.", "Unsupported: layers in 1 cell."]


def test_an_unjudged_check_fails_the_run_and_is_named():
    report = Report("", [cell("a"), cell("b", step="unjudged")])
    assert report.exit_code == 1
    assert glance.gaps(report) == ["Unjudged: step in 1 cell."]


def test_it_names_the_longest_position_and_dropout():
    cells = [
        cell("a").but(num_positions=2048, without_dropout=True),
        cell("b").but(num_positions=272, num_trained_positions=17),
    ]
    assert glance.gaps(Report("", cells)) == [
        "Any position past the longest that was tested: 2,048 tokens, and in some cells only 272. "
        "In training: 17 tokens.",
        "1 of 2 cells had dropout turned off, so training with it was not tested there.",
    ]
