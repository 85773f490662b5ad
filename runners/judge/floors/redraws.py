"""The floor measured again, before a 16-bit check fails by a little.

One token can amplify rounding far more than the rest, and the error of correct runs then varies tenfold. The
floor's one run may be a lucky one. So it runs several times more, and each time it rounds differently.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from runners.cell import Cell
from runners.judge.floors.distances import Errors
from runners.judge.floors.fp8_products import with_headroom
from runners.judge.floors.parameter_floors import rms
from runners.result import CheckResult, Status

NUM_REDRAWS = 8
# The worst of several runs is always above the first. At half, it seldom raises a steady floor.
_SHARE = 0.5
MOST_RAISED = 4  # times the first run's error


def is_near_miss(cell: Cell, result: CheckResult) -> bool:
    """Whether the check fails only against floors, and by so little that higher ones could pass it."""
    # At raised rates, a failure by a little stands only where stale weights explain it.
    if cell.dtype.num_bytes == 4 or cell.recipe.is_raised or result.status is not Status.FAIL:
        return False
    ratio, limit = _worst(cell, result)
    return math.isfinite(result.largest_error or 0) and 1 < ratio / limit <= MOST_RAISED


def _worst(cell: Cell, result: CheckResult) -> tuple[float, float]:
    """The ratio that is highest for its limit, and that limit."""
    pairs = [(ratio, getattr(cell.limits, rule)) for rule, ratio in result.ratios.items()]
    return max(pairs, key=lambda pair: pair[0] / pair[1], default=(0, 1))


def second_verdict(cell: Cell, first: CheckResult, second: CheckResult) -> CheckResult:
    """The result of a near miss, given that of judging it again."""
    if second.status is Status.FAIL:
        return second
    if second.status is Status.ERROR:  # a floor that has become too noisy to judge by undoes no failure
        return first
    ratio, limit = _worst(cell, first)
    remark = (
        f"the floor of {first.check} is unsteady, so a small fault could hide there; run fp32. Against its "
        f"first run alone, and not all {NUM_REDRAWS + 1}, the ratio is {ratio:.3g} of {limit:g}"
    )
    return second.but(
        reason="; ".join(filter(None, [second.reason, remark])),
        first_ratio=ratio,
        ratios=second.ratios | first.ratios,
    )


def combine_runs(runs: Sequence[Errors]) -> Errors:
    """The floor of all runs so far. A later one that overflows says nothing of rounding, and is left out."""
    first = runs[0]
    raised = _raised(runs, "rms", "worst", "column", "element", "max_abs")
    if "rms" in raised:
        # These two vary by luck and count towards other parameters' floors, so they never rise alone.
        raised |= _raised(runs, "scale_error", "mean_abs")
    # A router's gradient follows a few tokens, so more of its error lies along it than its size suggests.
    scale_errors = [run.scale_error for run in runs if math.isfinite(run.scale_error)]
    spread = min(rms(scale_errors), first.rms) if len(scale_errors) > 1 else 0.0
    return first.but(**raised, scale_spread=spread)


def _raised(runs: Sequence[Errors], *measures: str) -> dict[str, float]:
    """The new value of each of these measures that a later run raises."""
    raised = {}
    for measure in measures:
        first, *later = (abs(getattr(run, measure)) for run in runs)
        candidate = _SHARE * max(filter(math.isfinite, later), default=0)
        if candidate > first:
            raised[measure] = min(candidate, MOST_RAISED * first)
    return raised


@contextmanager
def rounding_anew(modules: Iterable[nn.Module], dtype: torch.dtype, seed: int) -> Iterator[None]:
    """Moves some of each module's outputs to a neighbouring number, so that every later rounding differs."""
    generator = torch.Generator().manual_seed(seed)
    reach = torch.finfo(dtype).eps / 2

    def nudge(values: Tensor) -> Tensor:
        factors = torch.empty(values.shape).uniform_(1 - reach, 1 + reach, generator=generator)
        return (values * factors.to(values.device)).to(values.dtype)

    def hook(_module: nn.Module, _args: Any, output: Any) -> Any:
        return nudge(output) if isinstance(output, Tensor) else (nudge(output[0]), *output[1:])

    # So small a move changes few roundings to fp8, and none of a weight's. Another scale changes all.
    with ExitStack() as hooks, with_headroom(2 ** ((seed + 1) / (NUM_REDRAWS + 1))):
        for module in modules:
            hooks.enter_context(module.register_forward_hook(hook))
        yield
