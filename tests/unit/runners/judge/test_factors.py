import pytest

from runners.judge.compare.factors import name_factor, usual_factors
from runners.models.batch import Batch, Document, Row

ROW = Row(documents=[Document.labelled_from(range(6))])  # 5 labels
BATCH = Batch(rows=[ROW] * 6)


def test_the_usual_factors_are_the_counts_and_their_inverses(make_cell):
    factors = usual_factors(make_cell(layout="dp2", microbatches=3), BATCH)
    assert sorted(factors.values()) == [1 / 30, 1 / 15, 1 / 6, 1 / 3, 1 / 2, 2, 3, 6, 15, 30]
    assert factors["one over the number of accumulation steps"] == 1 / 3


def test_a_count_of_one_is_no_factor_and_none_is_named_twice(make_cell):
    assert sorted(usual_factors(make_cell(microbatches=3), BATCH).values()) == [1 / 30, 1 / 3, 3, 30]


def test_a_factor_is_named_within_the_tolerance(make_cell, edge):
    name = name_factor(2 * (1 - 0.03 * edge.factor), make_cell(layout="dp2"), BATCH, 0.03)
    assert name == (None if edge.is_outside else "the number of data-parallel ranks")


def test_equal_counts_are_both_named(make_cell):
    name = name_factor(2, make_cell(layout="dp2", microbatches=2), BATCH, 0.03)
    assert name == "the number of accumulation steps and the number of data-parallel ranks"


@pytest.mark.parametrize(("dtype", "name"), [("fp16", "one over the loss scale"), ("bf16", None)])
def test_the_loss_scale_is_a_factor_where_there_is_one(make_cell, dtype, name):
    assert name_factor(1 / 1024, make_cell(dtype), BATCH, 0.03) == name


def test_a_factor_near_one_must_match_to_a_tenth_of_its_distance_from_one(make_cell, edge):
    recorded = Batch(rows=[ROW.but(rank=0, microbatch=0)])
    scale = 5 / 6 * (1 - edge.factor / 60)
    name = name_factor(scale, make_cell(), recorded, 0.03)
    assert name == (None if edge.is_outside else "the share of labels that are not first in their row")
    assert name_factor(scale, make_cell(), BATCH, 0.03) is None
