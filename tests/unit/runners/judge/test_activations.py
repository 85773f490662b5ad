import math

import pytest
import torch

from runners.cell import Tolerance
from runners.declared.phases import kink_phase
from runners.judge.findings import failures
from runners.judge.floors.distances import Errors
from runners.observe.pieces import Kind, Piece

LOGITS = "forward", Kind.LOGITS, ""
LOSSES = "forward", Kind.TOKEN_LOSS, ""
TRUTH = torch.full((100, 4), 0.5, dtype=torch.float64)  # each position's norm is 1
LOOSE = Errors(rms=0.1, worst=0.1, column=0.1, element=0.1)
FP32_EPS = 2**-23


def failed(findings):
    return [finding.subject or finding.what for finding in failures(findings)]


@pytest.fixture
def compare(make_comparer):
    def compare(values, floor=LOOSE, key=LOGITS, rows=None, **options):
        comparer = make_comparer({key: (TRUTH, floor)}, **options)
        return comparer.by_token("head", key, [(0, Piece("", values))], 1, rows)

    return compare


@pytest.mark.parametrize(
    ("measure", "index", "change", "subject"),
    [
        ("rms", (slice(None), slice(None)), 0.03 / 2, "all positions"),
        ("worst", (7, slice(None)), 0.08 / 2, "the worst position"),
        ("column", (slice(None), 2), 0.08, "column 2"),
        ("element", (7, 2), 0.08, "the worst single value"),
    ],
)
def test_each_measure_fails_just_past_its_limit(compare, edge, measure, index, change, subject):
    values = TRUTH.clone()
    values[index] += change * edge.factor
    assert failed(compare(values, LOOSE.but(**{measure: 0.01}))) == ([subject] if edge.is_outside else [])


@pytest.mark.parametrize(("dtype", "least"), [("bf16", 2**-9), ("fp16", 2**-12), ("fp32", 2**-25)])
def test_a_floor_of_zero_is_raised_to_the_dtypes_rounding(compare, edge, dtype, least):
    findings = compare(TRUTH * (1 + 3 * least * edge.factor), LOOSE.but(rms=0), dtype=dtype)
    assert failed(findings) == (["all positions"] if edge.is_outside else [])


def test_the_least_floor_of_a_column_and_a_value_follows_the_largest_true_one(compare):
    findings = compare(TRUTH, Errors(rms=0, peak=0.5, peak_element=0.25))
    assert [finding.floor for finding in findings] == [2**-9, 2**-9, 2**-10, 2**-11]


def test_token_losses_go_by_absolute_error_and_fp32s_epsilon_in_any_dtype(compare, edge):
    findings = compare(TRUTH + 3 * FP32_EPS * edge.factor, Errors(rms=0), LOSSES)
    assert failed(findings) == (["all positions"] if edge.is_outside else [])
    assert not any(finding.is_relative for finding in findings)


def test_a_nan_fails_unless_its_row_is_left_out(compare):
    values = TRUTH.clone()
    values[0, 0] = math.nan
    assert failures(compare(values))[0].what == "NaN or infinity in all positions"
    assert failed(compare(values, rows=torch.arange(100) > 0)) == []


def test_a_missing_token_fails_unless_its_row_is_left_out(compare):
    assert failed(compare(TRUTH[:99])) == ["no rank has 4 of its 400 elements"]
    assert failed(compare(TRUTH[:99], rows=torch.arange(100) < 99)) == []


@pytest.mark.parametrize(
    ("max_copies", "reasons"), [(2, []), (1, ["2 ranks compute the same token, where the layout has 1"])]
)
def test_a_token_on_too_many_ranks_fails(make_comparer, max_copies, reasons):
    pieces = [(rank, Piece("", TRUTH)) for rank in range(2)]
    comparer = make_comparer({LOGITS: (TRUTH, LOOSE)})
    assert failed(comparer.by_token("head", LOGITS, pieces, max_copies)) == reasons


def test_a_fixed_tolerance_replaces_the_floor(compare, edge):
    values = TRUTH.clone()
    values[3, 1] -= (0.001 + 0.004 * 0.5) * edge.factor
    findings = compare(values, tolerance=Tolerance(atol=0.001, rtol=0.004))
    assert failed(findings) == (["outside atol=0.001, rtol=0.004"] if edge.is_outside else [])


@pytest.mark.parametrize(("change", "fails"), [(0, False), (1e-15, True), (math.nan, True)])
def test_a_tolerance_of_zero_passes_equal_values_alone(compare, change, fails):
    values = TRUTH.clone()
    values[3, 1] += change
    assert bool(failed(compare(values, tolerance=Tolerance()))) == fails


def scalars(*values):
    return [
        (rank, Piece("", torch.tensor([value], dtype=torch.float64))) for rank, value in enumerate(values)
    ]


@pytest.mark.parametrize(
    ("kind", "floor", "cell", "allowed"),
    [
        (Kind.LOSS, 0.01, {}, 3 * 0.01),
        (Kind.LOSS, 0, {}, 3 * FP32_EPS),
        (Kind.LOSS, 0, {"loss_call": "mean"}, 3 * 2**-9 * 10),
        (Kind.LOSS, 0, {"loss_call": "mean", "dtype": "fp32"}, 3 * FP32_EPS),
        (Kind.GRAD_NORM, 0.01, {}, 4 * 0.01 * 10),
        (Kind.GRAD_NORM, 0, {}, 4 * 2**-9 * 10),
    ],
)
def test_the_worst_ranks_loss_or_norm_fails_just_past_its_limit(
    make_comparer, edge, kind, floor, cell, allowed
):
    comparer = make_comparer(
        {("step1", kind, ""): (torch.tensor([10.0]).double(), Errors(rms=floor))}, **cell
    )
    findings = comparer.scalar("step1", kind, scalars(10, 10 - allowed * edge.factor, 10))
    assert bool(failed(findings)) == edge.is_outside


@pytest.mark.parametrize("values", [(), (10, math.nan), (math.nan, 10), (10, math.inf)])
def test_a_loss_that_is_missing_or_not_finite_on_any_rank_fails(make_comparer, values):
    comparer = make_comparer({("step1", Kind.LOSS, ""): (torch.tensor([10.0]).double(), LOOSE)})
    assert failed(comparer.scalar("step1", Kind.LOSS, scalars(*values)))


def test_a_norm_may_also_move_as_far_as_crossing_a_kink_would_take_it(make_comparer, edge):
    entries = {
        ("step1", Kind.GRAD_NORM, ""): (torch.tensor([4.0]).double(), Errors(rms=0.01)),
        ("step1", Kind.GRAD, "w"): (torch.tensor([4.0, 0.0]), None),
        (kink_phase("step1", 0), Kind.GRAD, "w"): (torch.tensor([0.0, 3.0]), None),
    }
    findings = make_comparer(entries).scalar("step1", Kind.GRAD_NORM, scalars(5 + 0.16 * edge.factor))
    assert bool(failed(findings)) == edge.is_outside
