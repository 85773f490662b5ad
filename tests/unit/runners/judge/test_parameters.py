import math

import pytest
import torch

from runners.cell import Tolerance
from runners.judge.assemble import Malformed
from runners.judge.compare.parameters import ParameterComparer, compare_gradients
from runners.judge.findings import failures
from runners.judge.floors.distances import Errors
from runners.judge.floors.parameter_floors import ParameterFloor
from runners.models.batch import Batch, Document, Row
from runners.observe.pieces import Kind

# Both have the norm 1, and they are at right angles.
TRUTH = torch.full((4, 4), 0.25, dtype=torch.float64)
ACROSS = TRUTH * torch.tensor([1, -1, 1, -1])
FLOOR = ParameterFloor(overall=0.05, scale=0.01, row=0.05)
NAMES = [f"{layer}.{kind}" for layer in range(4) for kind in ("up", "gate", "down", "out")]


@pytest.fixture
def failures_of(make_comparer, make_parameters):
    def failures_of(values, floor=FLOOR, **options):
        parameters = make_parameters(dict.fromkeys(values, TRUTH.shape))
        comparer = ParameterComparer(make_comparer({}, parameters=parameters, **options), "gradient")
        for name, tensor in values.items():
            comparer.add(name, tensor, TRUTH, 1.0, floor)
        return failures(comparer.findings())

    return failures_of


def test_the_whole_error_fails_just_past_its_limit(failures_of, edge):
    found = failures_of({"w": TRUTH + 5 * 0.05 * edge.factor * ACROSS})
    assert [finding.rule for finding in found] == (["parameter"] if edge.is_outside else [])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_scale_fails_just_past_its_limit(failures_of, edge, sign):
    found = failures_of({"w": TRUTH * (1 + sign * 6 * 0.01 * edge.factor)})
    assert [finding.rule for finding in found] == (["scale"] if edge.is_outside else [])


def test_a_noisy_run_has_at_most_twice_the_room_for_its_scale(failures_of, edge):
    found = failures_of({"w": TRUTH * (1 + 2 * 6 * 0.01 * edge.factor) + 0.2 * ACROSS})
    assert [finding.rule for finding in found] == (["scale"] if edge.is_outside else [])


def test_a_row_fails_just_past_its_limit_and_is_named(failures_of, edge):
    values = TRUTH.clone()
    values[2] += 8 * 0.01 * edge.factor * 2 * ACROSS[2]
    found = failures_of({"w": values}, ParameterFloor(overall=0.05, row=0.01))
    assert [finding.subject for finding in found] == (["row 2 of its gradient"] if edge.is_outside else [])


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_value_that_is_not_finite_fails_its_own_parameter_alone(failures_of, bad):
    values = TRUTH.clone()
    values[0, 0] = bad
    (found,) = failures_of({"0.up": values, "1.up": TRUTH, "2.up": TRUTH})
    assert (found.where, found.what) == ("0.up", "NaN or infinity in its gradient")


@pytest.mark.parametrize(
    ("factor", "shown"), [(2, "2"), (0, "0"), (-1, "-1"), (1.002, "1.002"), (1e6, "1e+06")]
)
def test_an_exact_multiple_is_named_even_in_fp32(failures_of, factor, shown):
    (found,) = failures_of({"w": factor * TRUTH, "right": TRUTH}, ParameterFloor(1e-7), dtype="fp32")
    assert found.what == f"the gradient is {shown} × expected, in 1 of 2 parameters"


def test_a_multiple_is_named_only_if_the_rest_is_within_the_limit_times_its_factor(failures_of, edge):
    (found,) = failures_of({"w": 2 * TRUTH + 2 * 5 * 0.05 * edge.factor * ACROSS})
    assert ("times the floor" if edge.is_outside else "2 × expected") in found.what


def test_a_common_factor_that_no_parameter_shows_alone_fails_pooled(failures_of, edge):
    pooled_floor = 0.01 * math.sqrt(0.5 + 0.5 / len(NAMES))
    found = failures_of(dict.fromkeys(NAMES, TRUTH * (1 + 6 * pooled_floor * edge.factor)))
    reason = "the gradient is 1.04 × expected, in 16 of 16 parameters, pooled over the whole model"
    assert {finding.what for finding in found} == ({reason} if edge.is_outside else set())


@pytest.mark.parametrize(("part", "pool"), [("1.", "block 1"), ("gate", "every block's gate")])
def test_the_pool_that_holds_just_the_scaled_parameters_is_named(failures_of, part, pool):
    found = failures_of({name: 1.055 * TRUTH if part in name else TRUTH for name in NAMES})
    assert [part in finding.where for finding in found] == [True]
    assert found[0].what.endswith(f"in 4 of 16 parameters, pooled over {pool}")


def test_the_floor_of_a_pool_is_not_below_the_dtypes_rounding(failures_of, edge):
    values = dict.fromkeys(NAMES, TRUTH * (1 + 6 * 2**-9 * edge.factor))
    assert bool(failures_of(values, ParameterFloor(overall=0.05, scale=1.1 * 2**-9))) == edge.is_outside


@pytest.mark.parametrize(("num_wrong", "is_named"), [(18, False), (19, True)])
def test_a_usual_factor_is_named_if_over_nine_tenths_of_the_parameters_have_it(
    failures_of, num_wrong, is_named
):
    batch = Batch(rows=[Row(documents=[Document.labelled_from([1, 2, 3, 4])])] * 2)
    values = {f"w{number}": 2 * TRUTH if number < num_wrong else TRUTH for number in range(20)}
    found = failures_of(values, batch=batch, layout="dp2")
    assert f"in {num_wrong} of 20 parameters" in found[0].what
    assert ("which is the number of data-parallel ranks" in found[0].what) == is_named


def test_a_fixed_tolerance_replaces_every_floor(failures_of, edge):
    found = failures_of({"w": TRUTH + 0.5 * edge.factor}, tolerance=Tolerance(atol=0.5))
    assert [finding.what for finding in found] == (["outside atol=0.5, rtol=0"] if edge.is_outside else [])


def test_gradients_are_sized_by_the_truth_and_a_missing_one_fails(make_comparer, make_parameters, edge):
    floor = Errors(rms=0.01, worst=1, peak=0.5, shape=TRUTH.shape)
    entries = {("step1", Kind.GRAD, name): (100 * TRUTH, floor) for name in ("missing", "w")}
    comparer = make_comparer(entries, parameters=make_parameters({"missing": (4, 4), "w": (4, 4)}))

    def read(name, truth):
        if name == "missing":
            raise Malformed("no rank has it")
        return truth + 100 * 5 * 0.01 * edge.factor * ACROSS

    missing, *others = failures(compare_gradients(comparer, "step1", read))
    assert (missing.where, missing.what) == ("missing", "its gradient: no rank has it")
    assert [finding.where for finding in others] == (["w"] if edge.is_outside else [])
