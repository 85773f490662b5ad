import math
from types import SimpleNamespace

import pytest
import torch

from runners.judge.floors.distances import Errors
from runners.judge.floors.parameter_floors import ParameterFloors
from runners.judge.floors.redraws import combine_runs, is_near_miss, rounding_anew, second_verdict
from runners.result import CheckResult, Status


def test_each_redraw_rounds_in_its_own_way_and_by_one_step_at_most():
    module, values = torch.nn.Identity(), torch.linspace(1.1, 1.99, 999).bfloat16()
    moves = []
    for seed in (0, 1):
        with rounding_anew([module], torch.bfloat16, seed):
            moves.append((module(values) - values) / torch.finfo(torch.bfloat16).eps)
    assert set(moves[0].tolist()) == {-1, 0, 1}
    assert not moves[0].equal(moves[1])
    assert module(values) is values


def test_a_redraw_counts_by_half_and_up_to_four_times_unless_it_overflows():
    floor = Errors(rms=0.04, worst=0.5, scale_error=-0.01, max_abs=1, shape=(2, 3))
    redrawn = Errors(rms=0.4, worst=0.9, scale_error=-0.04, max_abs=math.inf, column=math.nan)
    assert combine_runs([floor, redrawn, floor]).but(scale_spread=0) == floor.but(rms=0.16, scale_error=0.02)
    assert combine_runs([floor, redrawn.but(rms=0.05)]).but(scale_spread=0) == floor


def test_the_spread_of_a_scale_raises_the_floor_of_its_own_parameter_alone():
    steady = Errors(rms=15e-4, scale_error=1e-4, shape=(4, 64))
    parameters = dict.fromkeys(("router", "other"), SimpleNamespace(local_name="gate"))

    def scales(*biases):
        router = combine_runs([steady, *(steady.but(scale_error=each) for each in biases)])
        floors = ParameterFloors(parameters, {"router": router, "other": steady}, least=0)
        return floors["router"].scale, floors["other"].scale

    by_chance = 15e-4 / 4
    assert scales() == scales(2e-4, -1e-4) == pytest.approx((by_chance, by_chance))
    assert scales(-7e-4, math.nan) == pytest.approx((5e-4, by_chance))
    assert scales(1.0) == pytest.approx((steady.rms, by_chance))


@pytest.mark.parametrize(
    ("second", "status", "first_ratio"),
    [("error", "fail", None), ("fail", "fail", None), ("unsupported", "unsupported", 9), ("pass", "pass", 9)],
)
def test_a_near_miss_never_goes_without_a_trace(second, status, first_ratio):
    cell = SimpleNamespace(limits=SimpleNamespace(rms=3, parameter=5))
    first = CheckResult(check="step", status="fail", ratios={"rms": 4, "parameter": 9})
    result = second_verdict(cell, first, CheckResult(check="step", status=second, ratios={"parameter": 2}))
    assert (result.status, result.first_ratio) == (status, first_ratio)
    assert ("9 of 5" in result.reason and result.ratios["parameter"] == 9) == bool(first_ratio)


@pytest.mark.parametrize("measure", ["rms", "worst", "column", "element", "max_abs"])
@pytest.mark.parametrize(("later", "floor"), [(1.99, 1), (2.01, 1.005), (7.99, 3.995), (8.01, 4)])
def test_the_edges_of_a_raised_floor(measure, later, floor):
    first = Errors(rms=1, worst=1, column=1, element=1, max_abs=1)
    assert combine_runs([first, first.but(**{measure: later})]) == first.but(**{measure: floor})


@pytest.mark.parametrize("first", [0.0, math.inf, math.nan])
def test_no_redraw_mends_a_first_run_that_is_exact_or_overflows(first):
    assert combine_runs([Errors(rms=first), Errors(rms=1)]).rms == pytest.approx(first, nan_ok=True)


@pytest.mark.parametrize(
    ("dtype", "changes", "is_near"),
    [
        ("bf16", {"ratios": {"rms": 3.0}}, False),  # it failed on something else
        ("bf16", {"ratios": {"rms": 3.01}}, True),
        ("fp16", {"ratios": {"rms": 12.0, "position": 32.0}}, True),
        ("bf16", {"ratios": {"rms": 12.01, "position": 32.0}}, False),
        ("bf16", {"ratios": {}}, False),
        ("bf16", {"largest_error": math.inf}, False),  # a bit-exact comparison failed too
        ("bf16", {"status": Status.ERROR}, False),
        ("fp32", {}, False),
    ],
)
def test_a_near_miss_is_a_16_bit_failure_by_at_most_four_limits(make_cell, dtype, changes, is_near):
    result = CheckResult(check="layers", status="fail", ratios={"rms": 6}, largest_error=0.1)
    assert is_near_miss(make_cell(dtype), result.but(**changes)) == is_near
