import pytest
import torch

from runners.judge.findings import Finding, failures
from runners.judge.training.decay import Decay, factor_to_see, with_decay_findings
from runners.recipe import Recipe

RECIPE = Recipe(lr=0.01, eps=1e-8, betas=(0.9, 0.99), weight_decay=0.1, clip_fraction=0.5)
# Both have the norm 1, and they are at right angles.
WEIGHT = torch.full((100, 100), 0.01, dtype=torch.float64)
ACROSS = WEIGHT * torch.tensor([1, -1]).repeat(50)
EXPECTED = 0.1 * ACROSS - 0.001 * WEIGHT


@pytest.mark.parametrize(
    ("update", "error"),
    [(EXPECTED, 0), (0.1 * ACROSS, -0.001), (EXPECTED - 0.002 * WEIGHT, 0.002), (EXPECTED + ACROSS, 0)],
)
def test_the_error_is_what_lies_along_the_weight(update, error):
    decay = Decay.of("w", 3 * WEIGHT, 3 * update, 3 * EXPECTED, 0.01, RECIPE)
    assert (decay.due, decay.error) == pytest.approx((0.001, error))


@pytest.mark.parametrize(
    ("expected", "share"), [(ACROSS, 0.02), (0.8 * ACROSS + 0.6 * WEIGHT, 0.62), (WEIGHT, 1)]
)
def test_the_floor_is_the_share_of_the_updates_that_can_lie_along_the_weight(expected, share):
    decay = Decay.of("w", WEIGHT, expected, expected, 0.01, RECIPE)
    assert decay.floor == pytest.approx(0.01 * share + 2**-25, rel=1e-9)


def test_no_decay_is_due_on_a_vector_or_under_plain_adam():
    assert Decay.of("w", WEIGHT[0], ACROSS[0], ACROSS[0], 0.01, RECIPE).due == 0
    assert Decay.of("w", WEIGHT, ACROSS, ACROSS, 0.01, RECIPE.but(optimizer="adam")).due == 0


def test_a_weight_of_zeros_passes():
    decay = Decay.of("w", 0 * WEIGHT, ACROSS, EXPECTED, 0.01, RECIPE)
    assert [finding.excess for finding in with_decay_findings([], [decay], 5, "update")] == [0]


def reasons(error, earlier=()):
    decay = Decay("w", due=0.001, error=error, noise=1e-5, rounding=1e-5)
    return [finding.what for finding in failures(with_decay_findings(list(earlier), [decay], 5, "update"))]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_decay_fails_just_past_its_limit(edge, sign):
    assert bool(reasons(sign * 5 * 2e-5 * edge.factor)) == edge.is_outside


def test_a_decay_is_called_lost_within_a_fifth_of_what_is_due(edge):
    (reason,) = reasons(-0.001 * (1 - 0.2 * edge.factor))
    wrong = "its update decays it by 0.000202, not 0.001"
    assert reason == (wrong if edge.is_outside else "its update has no weight decay")


def test_an_update_that_already_fails_keeps_its_reason_unless_the_decay_is_lost():
    wrong = Finding("w", "wrong", 9, 1, 5, rule="parameter")
    assert reasons(0.5, [wrong]) == ["wrong"]
    assert set(reasons(-0.001, [wrong])) == {"its update has no weight decay"}


def test_the_decay_must_grow_until_three_quarters_of_lost_decays_would_fail_twice_over():
    decays = [Decay("w", due=1, error=0, noise=noise, rounding=0.02) for noise in (0.4, 0.1, 0.5, 0.2, 0.3)]
    unseen = [Decay("vector", 0, 0, 0.9, 0), Decay("zeros", 1, 0, 1e100, 0)]
    assert factor_to_see(decays + unseen, limit=5, rate_factor=2) == pytest.approx(2 * 5 * (0.4 + 0.01))
    assert factor_to_see(unseen, limit=5, rate_factor=2) == 0
