"""Gradients that are 5% too large, in a model whose every gradient has 5% of noise in bf16."""

import math
from types import SimpleNamespace

import pytest

from runners.judge.compare.pooled_scales import Pool, Scale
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
    pool = Pool("", {"one": Scale(0.05, 0.01), "other": Scale(0.05, 0.01), "noisy": Scale(-0.5, 1.0)})
    assert pool.scale.excess == pytest.approx(0.05, rel=1e-3)
    # Between the floor of two independent members and that of two which always err together.
    assert 0.01 / math.sqrt(2) < pool.scale.floor < 0.01
