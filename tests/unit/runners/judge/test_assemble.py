import math

import pytest
import torch

from runners.jobs import footprint
from runners.judge.assemble import Conflict, Malformed, assemble, require_coverage, whole
from runners.observe.pieces import Piece, flat_mask

MATRIX = torch.arange(1.0, 13.0).view(4, 3)
ORDER = torch.tensor([2, 0, 3, 1])


@pytest.fixture(autouse=True, params=[1 << 18, 3], ids=["at once", "row by row"])
def elements_at_once(request, monkeypatch):
    monkeypatch.setattr(footprint, "FOOTPRINT", footprint.Footprint(elements_at_once=request.param))


def flat_shard(start, stop):
    held = flat_mask(MATRIX, start, stop)
    return Piece("w", MATRIX.where(held, math.nan), held=held)


@pytest.mark.parametrize(
    "pieces",
    [
        [Piece("w", MATRIX.bfloat16())],
        [Piece("w", MATRIX[1:], (1,)), Piece("w", MATRIX[:1])],
        [Piece("w", MATRIX[:, :2]), Piece("w", MATRIX[:, 2:], (0, 2))],
        [flat_shard(0, 5), flat_shard(5, 12)],
        [Piece("w", MATRIX[ORDER], tokens=ORDER)],
        [Piece("w", MATRIX[ORDER, :1], tokens=ORDER), Piece("w", MATRIX[ORDER, 1:], (0, 1), tokens=ORDER)],
    ],
    ids=["whole", "rows", "columns", "flat", "tokens", "tokens and columns"],
)
def test_each_way_to_shard_gives_the_tensor_in_fp64(pieces):
    assembly = whole(list(enumerate(pieces)), MATRIX.shape)
    assert (assembly.values.dtype, assembly.values.tolist()) == (torch.float64, MATRIX.tolist())
    assert (assembly.copies == 1).all()
    assert assembly.conflict is None


def test_equal_copies_are_counted_and_are_no_conflict_even_with_a_nan():
    values = MATRIX.clone()
    values[0, 0] = math.nan
    assembly = whole([(0, Piece("w", values)), (1, Piece("w", values[:2]))], MATRIX.shape, MATRIX)
    assert (assembly.copies[:, 0].tolist(), assembly.conflict) == ([2, 2, 1, 1], None)


def test_copies_that_differ_by_one_bit_conflict():
    other = MATRIX.clone()
    other[0, 0] += 2**-23
    pieces = [(3, Piece("w", MATRIX)), (5, Piece("w", other))]
    assert whole(pieces, MATRIX.shape).conflict == Conflict((3, 5), 2**-23)


@pytest.mark.parametrize("order", [1, -1])
def test_the_worse_copy_of_each_element_is_kept_and_a_nan_is_the_worst(order):
    copies = [[0.1, -2.0, math.nan], [-0.2, 1.0, math.inf]][::order]
    pieces = [(rank, Piece("w", torch.tensor(values))) for rank, values in enumerate(copies)]
    values = whole(pieces, (3,), torch.zeros(3)).values
    assert values.tolist() == pytest.approx([-0.2, -2.0, math.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("piece", "message"),
    [
        (Piece("w", MATRIX[:2], (3,)), "does not fit"),
        (Piece("w", MATRIX[:2], (-1,)), "does not fit"),
        (Piece("w", MATRIX.T), "does not fit"),
        (Piece("w", MATRIX, (0, 0, 0)), "does not fit"),
        (Piece("w", MATRIX, tokens=ORDER + 1), "does not fit"),
        (Piece("w", MATRIX, tokens=ORDER // 2), "gives one token twice"),
    ],
)
def test_a_piece_that_has_no_place_is_refused(piece, message):
    with pytest.raises(Malformed, match=message):
        assemble([(0, piece)], MATRIX.shape)


def test_only_the_needed_rows_must_be_covered():
    copies = assemble([(0, flat_shard(0, 11))], MATRIX.shape).copies
    require_coverage(copies, torch.tensor([True, True, True, False]))
    with pytest.raises(Malformed, match="no rank has 1 of its 6 elements"):
        require_coverage(copies, torch.tensor([False, False, True, True]))


def test_no_pieces_are_no_tensor():
    with pytest.raises(Malformed, match="no rank has it"):
        whole([], MATRIX.shape)
