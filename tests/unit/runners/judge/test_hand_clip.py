"""What is read off the factors of a clip by hand, where 16 bits leave them coarse."""

import pytest

from runners.backends.script.steps.by_hand import _is_rounded_count
from runners.judge.training.hand_clip import _by_norm, _Change
from runners.judge.training.steps import CLIP_TOLERANCE


def read(norms, factors):
    changes = [
        {"w": _Change({2.0: norm, 1.0: 7.7 * norm, float("inf"): 0.173 * norm}, factor, None, CLIP_TOLERANCE)}
        for norm, factor in zip(norms, factors, strict=True)
    ]
    return _by_norm(changes, ["w"], num_ranks=2)


def test_a_clip_is_read_through_its_rounding():
    assert read([4.0, 5.0], [1.004 / 4, 0.997 / 5]).description == "by the 2-norm at 1"


def test_a_norm_that_counts_each_gradient_twice_is_no_clip_at_seven_tenths():
    assert "counts each gradient 2 times" in read([4.0, 5.0], [0.5**0.5 / 4, 0.5**0.5 / 5]).fault


def test_a_constant_factor_on_like_norms_is_not_taken_for_a_clip():
    clip = read([3.0, 3.01], [0.333, 0.333])
    assert clip.may_be_a_factor
    assert not clip.description


@pytest.mark.parametrize(("factor", "is_count"), [(1 / 4, True), (1 / 211, True), (1 / 5, False)])
def test_a_small_divisor_is_a_count_only_if_the_step_has_it(factor, is_count, monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    assert _is_rounded_count(factor, num_passes=4) == is_count
