import math

import pytest
import torch

from runners.jobs import footprint
from runners.judge.floors.distances import absolute_errors, activation_errors, at_least, parameter_errors

MEASURES = [activation_errors, absolute_errors, lambda values, truth: parameter_errors(values, truth, 1.0)]


def ones(*shape):
    return torch.ones(shape, dtype=torch.float64)


def test_one_wrong_value_in_each_measure_of_an_activation():
    truth = ones(25, 16)  # each position's norm is 4
    values = truth.clone()
    values[7, 3] -= 2
    errors = activation_errors(values, truth)
    assert (errors.worst, errors.element, errors.worst_index) == (0.5, 0.5, 3)
    assert (errors.rms, errors.column) == pytest.approx((0.1, 0.1))
    assert (errors.peak, errors.peak_element) == (0.25, 0.25)
    assert (errors.max_abs, errors.mean_abs) == (2, 2 / 400)


@pytest.mark.parametrize(("norm", "divisor"), [(0, 1), (0.99, 1), (1.01, 1.01), (1e6, 1e6)])
def test_a_position_is_measured_by_its_own_norm_or_the_median_if_that_is_larger(norm, divisor):
    truth = ones(5, 1)
    truth[2] = norm
    values = truth.clone()
    values[2] += 0.5
    assert activation_errors(values, truth).worst == pytest.approx(0.5 / divisor)


def test_a_truth_of_zeros_is_matched_by_zeros_alone():
    zeros = 0 * ones(3, 2)
    assert activation_errors(zeros, zeros).rms == 0
    assert activation_errors(zeros + 1e-30, zeros).rms > 1


def test_absolute_errors_ignore_the_size_of_the_truth():
    truth = torch.tensor([[1000.0, 1.0], [0.0, 0.0]], dtype=torch.float64)
    errors = absolute_errors(truth + torch.tensor([[-3.0, 1.0], [0.0, 4.0]]), truth)
    assert (errors.rms, errors.worst, errors.mean_abs) == pytest.approx((math.sqrt(12.5), 4, 2))


@pytest.mark.parametrize("length", [1, 63, 64, 65, 127, 128, 321])
def test_the_plot_has_the_worst_error_of_up_to_64_ranges_of_positions(length):
    values = torch.randperm(length).double()[:, None]
    expected = tuple(part.max().item() for part in values.tensor_split(min(length, 64)))
    assert absolute_errors(values, 0 * values).by_position == expected


@pytest.mark.parametrize("shape", [(), (5,), (5, 3), (2, 5, 3)])
@pytest.mark.parametrize("factor", [1.05, 0.0, -1.0])
def test_a_multiple_of_a_parameter_has_all_its_error_along_the_truth(shape, factor):
    truth = 2 * ones(*shape)
    errors = parameter_errors(factor * truth, truth, truth.norm().item())
    assert (errors.scale_error, errors.rms) == pytest.approx((factor - 1, abs(factor - 1)))
    assert errors.across == pytest.approx(0, abs=1e-7)
    assert errors.shape == shape


def test_an_error_at_right_angles_has_no_scale_and_names_its_row():
    truth = torch.tensor([[4.0, 0.0], [3.0, 0.0]], dtype=torch.float64)
    errors = parameter_errors(truth + torch.tensor([[0.0, 0.0], [0.0, 1.0]]), truth, size=10)
    assert (errors.scale_error, errors.worst_index) == (0, 1)
    assert (errors.rms, errors.across, errors.worst, errors.peak) == pytest.approx((0.1, 0.1, 0.1, 0.4))


def test_16_bit_values_are_compared_in_fp64():
    errors = parameter_errors(ones(1).bfloat16(), ones(1) + 1e-12, 1.0)
    assert errors.rms == pytest.approx(1e-12, rel=1e-3, abs=0)


@pytest.mark.parametrize("measure", MEASURES)
def test_a_tensor_in_parts_has_the_errors_of_the_whole_and_is_left_unchanged(measure, monkeypatch):
    values, truth = torch.randn(2, 7, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    originals = values.clone(), truth.clone()
    whole = measure(values, truth)
    monkeypatch.setattr(footprint, "FOOTPRINT", footprint.Footprint(elements_at_once=8))
    for name, value in measure(values, truth):
        assert value == pytest.approx(getattr(whole, name), rel=1e-12), name
    assert values.equal(originals[0]) and truth.equal(originals[1])


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("row", [0, 3, 6])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_value_that_is_not_finite_shows_whichever_part_holds_it(measure, row, bad, monkeypatch):
    monkeypatch.setattr(footprint, "FOOTPRINT", footprint.Footprint(elements_at_once=8))
    values = ones(7, 4)
    values[row, 1] = bad
    errors = measure(values, ones(7, 4))
    assert not any(map(math.isfinite, (errors.rms, errors.worst, errors.max_abs, errors.mean_abs)))


def test_a_lower_bound_raises_a_floor_but_hides_no_overflow():
    assert (at_least(0.9, 1), at_least(1.1, 1), at_least(math.inf, 1)) == (1, 1.1, math.inf)
    assert math.isnan(at_least(math.nan, 1))
