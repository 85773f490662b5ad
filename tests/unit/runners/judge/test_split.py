from types import SimpleNamespace

import pytest
import torch

from runners.judge.compare.split import SplitCheck, optimizer_is_split, unexpected_names
from runners.layout import parse_layout
from runners.observe.pieces import Piece, flat_mask
from runners.parameters import Role

MATRIX = torch.zeros(4, 4)


@pytest.fixture
def make_check(make_parameters):
    def make(layout, shapes, moe_layers=(), **fields):
        parameters, anatomy = make_parameters(shapes, **fields), SimpleNamespace(blocks="layers")
        traits = SimpleNamespace(parameters=parameters, moe_layers=moe_layers, anatomy=anatomy)
        return SplitCheck(traits, parse_layout(layout))

    return make


EXPERT = {"role": Role.EXPERT, "moe_layers": (0,)}


@pytest.mark.parametrize(
    ("layout", "fields", "num_held", "copies", "reason"),
    [
        ("tp2", {}, 15, 1, None),
        ("tp2", {}, 16, 1, "rank 0 holds all of it, though tp2 splits it"),
        ("tp2", {"may_stay_whole": True}, 16, 2, None),
        ("tp2", {"role": Role.ROUTER, "moe_layers": (0,)}, 16, 2, None),
        ("tp2", {"role": Role.ATTENTION, "moe_layers": (0,)}, 16, 2, "holds all of it"),
        ("tp2_dp2_cp2", {}, 8, 4, None),
        ("tp2_dp2_cp2", {}, 8, 5, "5 ranks hold the same elements, where tp2_dp2_cp2 has 4"),
        ("dp2_zero2", {}, 16, 2, None),
        ("dp2_zero3", {}, 8, 1, None),
        ("dp2_zero3", {}, 16, 2, "2 ranks hold the same elements"),
        ("dp4_ep2", EXPERT, 8, 2, None),
        ("dp4_ep2", EXPERT, 9, 2, "more than its share of the experts"),
        ("dp4_ep2", EXPERT, 8, 3, "3 ranks hold the same elements"),
    ],
)
def test_how_much_of_a_matrix_a_rank_may_hold(make_check, layout, fields, num_held, copies, reason):
    pieces = [(0, Piece("0.w", MATRIX, held=flat_mask(MATRIX, 0, num_held)))]
    findings = make_check(layout, {"0.w": (4, 4)}, **fields).parameter("0.w", pieces, copies)
    assert [str(reason) in finding.what for finding in findings] == ([True] if reason else [])


def test_a_ranks_pieces_are_added_up(make_check):
    pieces = [(1, Piece("0.w", MATRIX[:2], (first,))) for first in (0, 2)]
    (finding,) = make_check("tp2", {"0.w": (4, 4)}).parameter("0.w", pieces, 1)
    assert finding.what.startswith("rank 1 holds all of it")


@pytest.mark.parametrize(("name", "shape"), [("0.norm", (4,)), ("embedding", (4, 4))])
def test_vectors_and_what_lies_outside_the_blocks_may_stay_whole(make_check, name, shape):
    pieces = [(rank, Piece(name, torch.zeros(shape))) for rank in range(2)]
    assert list(make_check("tp2", {name: shape}).parameter(name, pieces, 2)) == []


@pytest.mark.parametrize(
    ("layout", "ranks", "reasons"),
    [
        ("pp2", [0, 0, 1, 1], set()),
        ("pp2", [0, 0, 0, 0], {"the layers lie in 1 stages, where pp2 has 2"}),
        ("pp2", [0, 1, 0, 1], {"a stage has 2 runs of layers, where pp2 has 1"}),
        ("pp2_vp2", [0, 1, 0, 1], set()),
        ("pp2_vp2", [0, 0, 1, 1], {"a stage has 1 runs of layers, where pp2_vp2 has 2"}),
    ],
)
def test_the_layers_must_lie_in_the_layouts_stages(make_check, layout, ranks, reasons):
    check = make_check(layout, {f"{layer}.w": (4, 4) for layer in range(4)})
    for layer, rank in enumerate(ranks):
        assert list(check.parameter(f"{layer}.w", [(rank, Piece("", MATRIX))], 1)) == []
    assert {finding.what for finding in check.stages()} == reasons


@pytest.mark.parametrize(
    ("layout", "copies", "fails"),
    [
        ("dp2", 2, False),
        ("dp2_zero1", 1, False),
        ("dp2_zero1", 2, True),
        ("tp2_dp2_zero2", 2, False),
        ("tp2_dp2_zero2", 3, True),
    ],
)
def test_zero_splits_the_optimizers_state_but_for_tp(layout, copies, fails):
    assert bool(list(optimizer_is_split(parse_layout(layout), "w", copies))) == fails


def test_a_name_that_the_model_lacks_fails():
    assert [finding.where for finding in unexpected_names(["w", "extra"], {"w": (4,)})] == ["extra"]
