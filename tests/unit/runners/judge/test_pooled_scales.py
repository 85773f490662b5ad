"""Gradients that are 5% too large, in a model whose every gradient has 5% of noise in bf16."""

import math
from types import SimpleNamespace

import pytest

from runners.judge.compare.pooled_scales import Scale, ScalePool, best_explanation, pools
from runners.judge.floors.distances import Errors
from runners.judge.floors.parameter_floors import ParameterFloors


def test_a_noisy_parameter_leaves_the_floors_of_steady_ones_low():
    steady = Errors(rms=0.04, scale_error=0.002, shape=(64, 64))
    errors = {f"steady{number}": steady for number in range(30)}
    errors["noisy"] = steady.but(rms=0.4, scale_error=0.1)
    parameters = {name: SimpleNamespace(local_name=name) for name in errors}
    floors = ParameterFloors(parameters, errors, least=0)
    assert floors["noisy"].scale == 0.1
    assert floors["steady0"].scale < 0.003


def test_a_noisy_member_hardly_moves_its_pool():
    pool = ScalePool("", {"one": Scale(0.05, 0.01), "other": Scale(0.05, 0.01), "noisy": Scale(-0.5, 1.0)})
    assert pool.scale.excess == pytest.approx(0.05, rel=1e-3)
    # Between the floor of two independent members and that of two which always err together.
    assert 0.01 / math.sqrt(2) < pool.scale.floor < 0.01


@pytest.mark.parametrize("size", [2, 100])
def test_a_pools_floor_takes_its_members_as_half_correlated(size):
    pool = ScalePool("", {str(number): Scale(0.0, 0.01) for number in range(size)})
    assert pool.scale.floor == pytest.approx(0.01 * math.sqrt(0.5 + 0.5 / size))


@pytest.mark.parametrize(("excess", "reach"), [(0.0, 0.05), (-0.5, 0.05), (2.0, 0.15)])
def test_a_pool_is_uniform_within_its_members_noise_which_grows_with_the_factor(edge, excess, reach):
    apart = reach * edge.factor
    pool = ScalePool("", {"one": Scale(excess + apart, 0.01), "other": Scale(excess - apart, 0.01)})
    assert pool.is_uniform(limit=5) != edge.is_outside


def test_each_pool_has_at_least_two_members(make_parameters):
    scales = dict.fromkeys(["0.up", "0.down", "1.up", "head", "embedding"], Scale(0.0, 0.01))
    found = pools(make_parameters(dict.fromkeys(scales, (4,))), scales)
    assert {pool.name: list(pool.members) for pool in found} == {
        "the whole model": list(scales),
        "every mlp parameter": list(scales),
        "block 0": ["0.up", "0.down"],
        "every block's up": ["0.up", "1.up"],
    }


def test_a_pool_is_no_explanation_where_one_parameter_accounts_for_more(edge):
    pool = ScalePool("", {str(number): Scale(0.05, 0.01) for number in range(4)})  # 10 floors together
    scales = {**pool.members, "alone": Scale(0.1 * edge.factor, 0.01)}
    assert best_explanation([pool], scales) == (None if edge.is_outside else pool)
