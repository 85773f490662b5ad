import math
from dataclasses import replace

import pytest
import torch

from runners.judge.assemble import Malformed, whole
from runners.judge.findings import Finding, broken, conclude, explained
from runners.judge.floors.distances import activation_errors
from runners.observe.pieces import Piece


@pytest.mark.parametrize(
    ("error", "floor", "status"),
    [
        (0.03, 0.01, "pass"),
        (0.031, 0.01, "fail"),
        (math.nan, 0.01, "fail"),
        (0.0, math.nan, "error"),
        (0.4, 0.4, "error"),
    ],
)
def test_verdict(error, floor, status):
    assert conclude("logits", [Finding("x", "", error, floor, 3, is_relative=True)]).status == status


def test_nothing_to_compare_is_no_pass():
    assert conclude("logits", []).status == "fail"


def test_a_huge_position_does_not_hide_a_wrong_one():
    truth = torch.ones(100, 4, dtype=torch.float64)
    truth[0] *= 1e6
    values = truth.clone()
    values[50] *= 1.5
    assert activation_errors(values, truth).worst == pytest.approx(0.5)


@pytest.mark.parametrize("bad_rank", range(3))
def test_the_wrong_copy_is_kept_whichever_rank_has_it(bad_rank):
    pieces = [(rank, Piece("w", torch.tensor([1.0, 5.0 if rank == bad_rank else 2.0]))) for rank in range(3)]
    assembly = whole(pieces, (2,), torch.tensor([1.0, 2.0]))
    assert assembly.values.tolist() == [1.0, 5.0]
    assert bad_rank in assembly.conflict.ranks


@pytest.mark.parametrize(
    ("piece", "message"),
    [
        (Piece("w", torch.ones(3)), "no rank has 1 of its 4"),
        (Piece("w", torch.ones(4), (1,)), "does not fit"),
        (Piece("w", torch.ones(2, 2)), "does not fit"),
        (Piece("w", torch.ones(4), held=torch.zeros(4, dtype=torch.bool)), "no rank has it"),
    ],
)
def test_pieces_that_do_not_make_the_tensor(piece, message):
    with pytest.raises(Malformed, match=message):
        whole([(0, piece)], (4,))


@pytest.mark.parametrize(("error", "status"), [(0.0, "pass"), (5e-324, "fail"), (math.nan, "fail")])
def test_with_no_floor_only_an_error_of_zero_passes(error, status):
    result = conclude("weights", [Finding("w", "differs", error)])
    assert (result.status, result.where) == (status, "w" if status == "fail" else "")


@pytest.mark.parametrize("floor", [math.inf, math.nan])
def test_a_floor_that_overflowed_is_an_error_even_beside_a_failure(floor):
    result = conclude("layers", [broken("one", "wrong"), Finding("other", "", 1.0, floor, 3)])
    assert (result.status, result.where) == ("error", "other")


def test_a_pass_is_an_error_where_zeros_would_pass_in_the_median_place(edge):
    floors = 0.001, 0.25 * edge.factor, 100
    findings = [Finding("", "", 0.0, floor, 4, is_relative=True) for floor in floors]
    assert conclude("grads", findings).status == ("error" if edge.is_outside else "pass")


def test_noise_is_weighed_for_each_subject_and_only_where_errors_are_relative():
    quiet = [Finding("", "", 0.0, 0.01, 5, is_relative=True, subject="its gradient")] * 3
    noisy = Finding("", "", 0.0, 0.5, 5, subject="its update")
    assert conclude("step", [*quiet, noisy]).status == "pass"
    assert conclude("step", [*quiet, replace(noisy, is_relative=True)]).status == "error"
    assert conclude("step", [*quiet, replace(noisy, is_relative=True, error=3.0)]).status == "fail"


@pytest.mark.parametrize(("first", "where"), [(False, "worst"), (True, "first")])
def test_the_worst_finding_goes_by_its_own_limit_and_each_rule_keeps_its_largest_ratio(first, where):
    findings = [
        Finding("passes", "", 2.0, 1.0, 3, rule="rms"),
        Finding("first", "", 9.0, 1.0, 8, rule="position"),
        Finding("worst", "", 6.0, 1.0, 3, rule="rms"),
        Finding("later", "", 1.0, 1.0, 3, rule="rms"),
    ]
    result = conclude("layers", findings, first=first)
    assert (result.where, result.largest_error, result.ratios) == (where, 9, {"rms": 6, "position": 9})


def test_a_cause_is_added_to_failures_alone():
    findings = [Finding("", "passes", 3.0, 1.0, 3), Finding("", "fails", 3.01, 1.0, 3)]
    assert [finding.what for finding in explained(findings, "why")] == ["passes", "fails; why"]
