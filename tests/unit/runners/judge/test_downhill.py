import math
from types import SimpleNamespace

import pytest
import torch

from runners.judge.training.downhill import Downhill


def goes_uphill(downhill, gradient, update, size=10_000, weight=(1, 0, 0)):
    """The three vectors are given by their first elements, and are zero elsewhere."""
    weight, gradient, update = (
        torch.tensor([*start, *[0] * (size - 3)], dtype=torch.float64) for start in (weight, gradient, update)
    )
    step = SimpleNamespace(before={"w": weight}, after={"w": weight + update}, gradients={"w": gradient})
    return bool(list(downhill.findings(step, "step1")))


@pytest.mark.parametrize(("size", "threshold"), [(10_000, 0.2), (100, 0.5)])
def test_an_update_fails_past_a_cosine_of_a_fifth_or_what_chance_gives_its_size(edge, size, threshold):
    cosine = threshold * edge.factor
    assert (
        goes_uphill(Downhill({}), (0, 1, 0), (0, cosine, math.sqrt(1 - cosine**2)), size) == edge.is_outside
    )


def test_the_decay_neither_causes_nor_hides_a_failure():
    assert not goes_uphill(Downhill({}), (-9, 1, 0), (-0.9, -0.01, 0))
    assert not goes_uphill(Downhill({}), (-9, 1, 0), (-0.5, 0, 0))
    assert goes_uphill(Downhill({}), (9, 1, 0), (-0.9, 0.01, 0))


def test_a_weight_of_zeros_is_judged_and_a_gradient_of_zeros_passes():
    assert goes_uphill(Downhill({}), (0, 1, 0), (0, 1, 0), weight=(0, 0, 0))
    assert not goes_uphill(Downhill({}), (0, 0, 0), (0, 1, 0))


def test_only_the_first_move_is_judged():
    downhill = Downhill({})
    assert not goes_uphill(downhill, (0, 1, 0), (0, -1, 0))
    assert not goes_uphill(downhill, (0, 1, 0), (0, 1, 0))


@pytest.mark.parametrize(("earlier", "fails"), [(1, True), (-1, False)])
def test_after_a_warm_up_the_move_may_follow_any_gradient_so_far(earlier, fails):
    downhill = Downhill({})
    assert not goes_uphill(downhill, (0, earlier, 0), (0, 0, 0))
    assert goes_uphill(downhill, (0, 1, 0), (0, 1, 0)) == fails
