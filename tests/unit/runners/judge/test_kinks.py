import math

import pytest
import torch
import torch.nn.functional as F

from runners.judge.assemble import Malformed
from runners.judge.floors.kinks import Kinks, TrueKinks, across_kinks


def gradient(mode, values, function=F.relu, dtype=torch.float64):
    values = torch.tensor(values, dtype=dtype, requires_grad=True)
    with mode:
        function(values * 1).sum().backward()
    return values.grad.tolist()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("size", [1, 1000])
def test_a_value_is_doubtful_within_5e_6_of_the_inputs_rms(edge, sign, size):
    kinks = Kinks()
    gradient(kinks, [math.sqrt(2) * size, sign * 5e-6 * size * edge.factor])
    assert kinks.doubtful_sides() == ({} if edge.is_outside else {(0, 1): sign > 0})


def test_a_value_exactly_on_a_kink_is_not_doubtful():
    kinks = Kinks()
    gradient(kinks, [1.0, 0.0])
    assert kinks.doubtful_sides() == {}


@pytest.mark.parametrize(("num_near", "num_followed"), [(12, 12), (13, 12), (200, 12), (201, 0)])
def test_the_nearest_12_are_followed_unless_there_are_over_200(num_near, num_followed):
    kinks = Kinks()
    gradient(kinks, [1.0, *(1e-12 * index for index in range(1, num_near + 1))])
    assert list(kinks.doubtful_sides()) == [(0, index) for index in range(1, num_followed + 1)]


@pytest.mark.parametrize(
    "function",
    [
        F.relu,
        lambda values: F.relu(values, inplace=True),
        lambda values: values.clamp(min=0),
        lambda values: torch.clip(values, 0, math.inf),
    ],
)
def test_a_forced_side_changes_the_gradient_of_its_own_value_alone(function):
    values = [1.0, -1.0, 1.0, -1.0]
    assert gradient(Kinks(), values, function) == [1, 0, 1, 0]
    assert gradient(Kinks({(0, 0): False, (0, 1): True, (1, 3): True}), values, function) == [0, 1, 1, 0]


def test_a_forced_side_leaves_the_output_as_it_is():
    with Kinks({(0, 0): True, (0, 1): False}):
        assert F.relu(torch.tensor([-1.0, 2.0], requires_grad=True)).tolist() == [0, 2]


def expected_after(values, effects):
    """The expected gradient, from a truth of zeros."""
    effects = [{"w": torch.tensor(effect).double()} for effect in effects]
    expected = across_kinks(lambda _: torch.zeros(3).double(), lambda *_: torch.tensor(values), effects)
    return expected("w").tolist()


@pytest.mark.parametrize(
    ("share", "taken"), [(0.49, 0), (0.51, 1), (-0.49, 0), (-0.51, -1), (3.0, 1), (math.nan, 0)]
)
def test_the_truth_takes_all_of_a_kinks_effect_or_none(share, taken):
    assert expected_after([2 * share, 0.0, 9.0], [[2, 0, 0]]) == [2 * taken, 0, 0]


def test_of_two_effects_that_overlap_only_the_crossed_one_is_taken():
    assert expected_after([1.0, 0.1, 0.0], [[1, 0, 0], [1, 0.1, 0]]) == pytest.approx([1, 0.1, 0])


def test_a_gradient_that_does_not_assemble_is_left_out_of_the_fit():
    def read(name, truth):
        if name == "missing":
            raise Malformed("no rank has it")
        return truth + 1

    effect = {"missing": torch.full((1,), 9.0).double(), "w": torch.ones(1).double()}
    assert across_kinks(lambda _: torch.zeros(1).double(), read, [effect])("w").item() == 1


def test_a_16_bit_floor_passes_a_share_by_the_root_of_the_chance_of_crossing():
    values, true = [0.25, -0.25, 0.0, 8.0, -8.0], TrueKinks()
    gradient(true, values)
    # The floor's inputs are off by 0.125, so the first two lie one assumed deviation from the kink.
    shares = gradient(true.blur(), [value + 0.125 for value in values], dtype=torch.float16)
    root = math.sqrt(0.158655)
    assert shares == pytest.approx([1 - root, root, 0, 1, 0], abs=1e-3)


@pytest.mark.parametrize("floor_values", [[0.5, -0.5], [0.5, -math.inf], [0.5, -0.5, -0.1]])
def test_a_call_that_is_exact_overflows_or_is_not_the_truths_is_not_blurred(floor_values):
    true = TrueKinks()
    gradient(true, [0.5, -0.5])
    assert gradient(true.blur(), floor_values, dtype=torch.float16)[:2] == [1, 0]
