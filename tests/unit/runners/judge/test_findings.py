import math

import pytest
import torch

from runners.judge.assemble import Malformed, whole
from runners.judge.findings import Finding, conclude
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
