import math

import pytest

from runners.judge.floors.distances import Errors
from runners.judge.floors.parameter_floors import ParameterFloor, ParameterFloors, gradient_sizes


@pytest.fixture
def floors_of(make_parameters):
    def floors_of(errors, least=0.0):
        shapes = {name: own.shape for name, own in errors.items()}
        return ParameterFloors(make_parameters(shapes), errors, least)

    return floors_of


def test_a_gradient_that_is_zero_beside_its_block_is_sized_by_the_block(make_parameters, edge):
    norms = {"0.q": 1e-10 * edge.factor, "0.v": 1.0, "1.v": 1e6}
    size = gradient_sizes(make_parameters(dict.fromkeys(norms, (4,))), norms)["0.q"]
    assert size == (norms["0.q"] if edge.is_outside else 1.0)


def test_a_key_bias_is_sized_with_those_of_its_peers_that_train(make_parameters):
    parameters = make_parameters({"0.k": (4,), "0.q": (4,)}, sized_with=("0.q", "0.frozen"))
    assert gradient_sizes(parameters, {"0.k": 3.0, "0.q": 4.0})["0.k"] == 5


def test_a_block_of_zeros_still_has_a_divisor(make_parameters):
    assert gradient_sizes(make_parameters({"0.q": (4,)}), {"0.q": 0.0})["0.q"] ** 2 > 0


def test_no_floor_is_below_the_least(floors_of):
    floor = floors_of({"w": Errors(rms=0, peak=0.5, shape=(64, 64))}, least=0.01)["w"]
    assert floor == ParameterFloor(overall=0.01, scale=0.01, row=0.005)


@pytest.mark.parametrize(("size", "lucky"), [(1023, 0.02), (1024, 0.001)])
def test_a_small_parameter_gets_the_median_of_its_namesakes(floors_of, size, lucky):
    measured = {"0.norm": 0.001, "1.norm": 0.02, "2.norm": 0.9, "0.other": 0.5, "1.other": 0.5}
    floors = floors_of({name: Errors(rms=rms, shape=(size,)) for name, rms in measured.items()})
    assert (floors["0.norm"].overall, floors["2.norm"].overall) == (lucky, 0.9)


@pytest.mark.parametrize(("size", "lucky"), [(16, 0.05), (17, 0.01)])
def test_a_tiny_bias_gets_the_usual_ratio_to_its_weights_error(floors_of, size, lucky):
    errors = {}
    for layer, ratio in enumerate([1, 7]):  # their RMS is 5
        errors[f"{layer}.router.weight"] = Errors(rms=0.01, mean_abs=2, shape=(size, 64))
        errors[f"{layer}.router.bias"] = Errors(rms=0.01, mean_abs=2 * ratio, shape=(size,))
    floors = floors_of(errors)
    assert floors["0.router.bias"].overall == pytest.approx(lucky)
    assert floors["0.router.bias"].scale == pytest.approx(lucky * math.sqrt(16 / size))
    assert floors["1.router.bias"].overall == 0.01


@pytest.mark.parametrize(
    ("shape", "peak", "share"),
    [
        ((4,), 1.0, 1),
        ((16,), 1.0, 1),
        ((64,), 1.0, 1 / 2),
        ((64, 64), 1 / 8, 1 / 16),  # all rows are alike
        ((64, 64), 1.0, 1 / 2),  # one row holds it all
    ],
)
def test_a_scale_gets_the_share_of_the_error_that_chance_puts_along_the_truth(floors_of, shape, peak, share):
    assert floors_of({"w": Errors(rms=0.1, peak=peak, shape=shape)})["w"].scale == pytest.approx(0.1 * share)


def test_the_usual_share_is_kept_apart_for_matrices_and_vectors(floors_of):
    matrix = Errors(rms=0.1, shape=(256, 256))
    errors = {
        "lucky": matrix,
        "tilted": matrix.but(scale_error=-0.08),
        "overflowed": matrix.but(rms=math.inf),
        "vector": Errors(rms=0.1, shape=(1600,)),
    }
    floors = floors_of(errors)
    assert floors["lucky"].scale == pytest.approx(0.08 / math.sqrt(2))
    assert floors["tilted"].scale == 0.08
    assert floors["vector"].scale == pytest.approx(0.01)


def test_a_rows_floor_is_at_least_the_largest_rows_part_of_the_whole(floors_of, edge):
    errors = Errors(rms=0.1, worst=0.05 * edge.factor, peak=0.5, shape=(64, 64))
    assert floors_of({"w": errors})["w"].row == (errors.worst if edge.is_outside else 0.05)


def test_a_vector_and_a_matrix_of_zeros_have_no_rows_to_judge(floors_of):
    floors = floors_of({"vector": Errors(rms=1, peak=1, shape=(9,)), "zeros": Errors(rms=1, shape=(3, 3))})
    assert (floors["vector"].row, floors["zeros"].row) == (None, None)


def test_a_floor_that_overflowed_stays_nan(floors_of):
    floor = floors_of({"w": Errors(rms=math.nan, worst=math.nan, peak=1, shape=(2, 2))}, least=0.1)["w"]
    assert all(map(math.isnan, (floor.overall, floor.scale, floor.row)))


@pytest.mark.parametrize(("across", "gain"), [(0.99, 1), (1.01, 1.01), (1.99, 1.99), (2.01, 2)])
def test_noise_across_the_truth_raises_the_floor_of_a_scale_up_to_twice(across, gain):
    floor = ParameterFloor(overall=1, scale=0.1).for_run(Errors(rms=math.hypot(across, 3), scale_error=3))
    assert (floor.overall, floor.scale) == pytest.approx((1, 0.1 * gain))
