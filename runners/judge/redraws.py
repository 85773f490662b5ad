"""The floor measured again, before a 16-bit check fails by a little.

One token can amplify rounding far more than the rest, and the error of correct runs then varies tenfold. The
floor's one run may be a lucky one. So it runs several times more, and each time it rounds differently.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from runners.cell import Cell
from runners.judge.distances import Errors
from runners.result import CheckResult, Status

NUM_REDRAWS = 8
# The worst of several runs is always above the first. At half, it seldom raises a steady floor.
_SHARE = 0.5
_NEAR = 4  # times the limit; beyond that a failure stands without the cost
_MAGNITUDES = ("typical", "worst", "column", "element", "bias", "max_abs")


def is_near_miss(cell: Cell, result: CheckResult) -> bool:
    """Whether the check fails only against floors, and by so little that a higher one could pass it."""
    if cell.dtype.num_bytes == 4 or result.status is not Status.FAIL:
        return False
    excesses = [ratio / getattr(cell.limits, rule) for rule, ratio in result.ratios.items()]
    return math.isfinite(result.largest_error or 0) and 1 < max(excesses, default=0) <= _NEAR


def cleared_note(cell: Cell, first: CheckResult) -> str:
    return (
        f"In {cell.id}, the floor of {first.check} is unsteady, so a small fault could hide there; run fp32. "
        f"The check passes against {NUM_REDRAWS + 1} runs of the floor, and is at {first.ratio:.3g} of "
        f"{first.limit:g} against the first alone."
    )


def raised(floor: Errors, redrawn: Errors) -> Errors:
    """A run that overflows says nothing of rounding, and is left out."""
    shares = {name: _SHARE * abs(getattr(redrawn, name)) for name in _MAGNITUDES}
    higher = {name: each for name, each in shares.items() if abs(getattr(floor, name)) < each < math.inf}
    if "typical" not in higher:
        higher.pop("bias", None)  # one number varies by luck, and would raise every parameter's floor
    return floor.but(**higher)


@contextmanager
def rounding_anew(modules: Iterable[nn.Module], dtype: torch.dtype, seed: int) -> Iterator[None]:
    """Moves some of each module's outputs to a neighbouring number, so that every later rounding differs."""
    generator, reach = torch.Generator().manual_seed(seed), torch.finfo(dtype).eps / 2

    def nudge(values: Tensor) -> Tensor:
        factors = torch.empty(values.shape).uniform_(1 - reach, 1 + reach, generator=generator)
        return (values * factors.to(values.device)).to(values.dtype)

    def hook(_module: nn.Module, _args: Any, output: Any) -> Any:
        return nudge(output) if isinstance(output, Tensor) else (nudge(output[0]), *output[1:])

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(hook))
        yield
