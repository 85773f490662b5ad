"""Sees what a script's own code does to the gradients between the backward pass and the clip or step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Outline:
    """Of the part of a gradient that this rank holds."""

    norm: float
    peak: float
    rounding: float  # of its norm

    @classmethod
    def of(cls, local: Tensor, divisor: float = 1.0) -> "Outline":
        peak = local.abs().max().item() if local.numel() else 0.0
        return cls(
            local.double().norm().item() / divisor, peak / divisor, 1e-2 if local.itemsize == 2 else 1e-5
        )


def common_factor(before: Mapping[Tensor, Outline], after: Mapping[Tensor, Outline]) -> float | None:
    """None if the gradients changed in another way, as in a reduction across the ranks."""
    pairs = [(before[key], after[key]) for key in after if key in before and before[key].norm]
    if not pairs:
        return None
    factor = math.hypot(*(new.norm for _, new in pairs)) / math.hypot(*(old.norm for old, _ in pairs))
    is_common = all(math.isclose(new.norm, factor * old.norm, rel_tol=old.rounding) for old, new in pairs)
    return factor if is_common else None


def is_clamped(before: Mapping[Tensor, Outline], after: Mapping[Tensor, Outline]) -> bool:
    """Whether one bound holds all gradients, and only those that were past it changed."""
    bound = max((outline.peak for outline in after.values()), default=0.0)
    peaks = [(before[key].peak, after[key].peak) for key in after if key in before]
    is_bounded = all(math.isclose(new, min(old, bound), rel_tol=1e-6) for old, new in peaks)
    return bound > 0 and is_bounded and any(old > 1.001 * bound for old, _ in peaks)
