"""What a script's record shows of the steps that it dropped, and of its own changes to the gradients."""

import math
from collections.abc import Callable, Iterator, Sequence

from runners.cell import Cell
from runners.declared.check_specs import CHECK_SPECS, CheckSpec
from runners.recipe import NO_CLIP
from runners.result import CheckResult, Status, unmeasured
from runners.trace.reader import TracedStep
from runners.trace.records import RankStep

Steps = Sequence[TracedStep]
# A loss scale that a script fixes itself is one of these.
STATIC_SCALES = (*(2.0**power for power in range(1, 25)), *(10.0**power for power in range(1, 7)))
_ROUNDING = 2e-3
# A dynamic scale settles at the largest that fits, so a batch may well overflow at it, but seldom at half.
_SETTLING = 2


def results_where(
    cell: Cell, holds: Callable[[CheckSpec], object], status: Status, reason: str
) -> list[CheckResult]:
    return unmeasured([check for check in cell.runnable if holds(CHECK_SPECS[check])], status, reason)


def with_recipe(cell: Cell, steps: Steps) -> Cell:
    """The cell with the script's own optimizer, clip and loss scale."""
    first = steps[0].first
    recipe = next((group.recipe for group in first.groups or () if group.recipe), cell.recipe)
    recipe = recipe.but(
        rate_factor=1.0,
        decay_factor=1.0,
        rates=tuple(abs(step.rate) for step in steps),
        clip=0.0 if first.clip >= NO_CLIP else first.clip,
    )
    loss_scale = first.loss_scale * (static_scale(first) if cell.dtype.name == "fp16" else 1)
    return cell.but(recipe=recipe, dtype=cell.dtype.but(loss_scale=loss_scale))


def unfollowed(cell: Cell, steps: Steps) -> Iterator[CheckResult]:
    """The checks of what the script did in its steps, and the truth cannot."""
    # Larger rates than the script's own can make a gradient jump.
    if not (cell.recipe.is_raised or any(dropped_step_faults(cell, steps))) and (
        doubt := dropped_batches(steps) or unexplained_skip(steps)
    ):
        yield from results_where(cell, lambda spec: spec.judges_updates, Status.UNJUDGED, doubt)


def dropped_step_faults(cell: Cell, steps: Steps) -> Iterator[str]:
    if count := sum(rank.num_dropped_nan_passes for step in steps for rank in step.ranks):
        yield (
            f"the forward pass or the loss gave NaN or infinity in {count} of the script's microbatches, "
            "which it then dropped. No loss scale reaches a forward pass"
        )
    elif (count := num_skipped(steps)) and cell.dtype.name != "fp16":
        yield f"the gradient was not finite in {count} of the script's steps, which it skipped"


def num_skipped(steps: Steps) -> int:
    return sum(len(step.first.skipped_scales) for step in steps)


def dropped_batches(steps: Steps) -> str | None:
    if count := sum(rank.num_dropped_batches for step in steps for rank in step.ranks):
        return (
            f"{count} of the script's batches went forward and never backward, as when it drops a NaN loss. "
            "If they are an evaluation, run them under no_grad or model.eval()"
        )
    return None


def unexplained_skip(steps: Steps) -> str | None:
    """Steps that were skipped below a scale that had fitted. Those may have had a NaN at any scale."""
    fitted = 0.0
    for first in (step.first for step in steps):
        if first.skipped_scales and (scale := min(first.skipped_scales)) * _SETTLING <= fitted:
            return (
                f"the script skipped a step at a loss scale of {scale:g}, after {fitted:g} had fitted. "
                "That may be a NaN in the backward pass, and no overflow; bf16 or fp32 would tell"
            )
        fitted = max(fitted, first.loss_scale)
    return None


def static_scale(step: RankStep) -> float:
    """What the script's own code divided its gradients by, if that is a usual loss scale."""
    return next((scale for scale in STATIC_SCALES if _is_near(step.rescaled or 1.0, 1 / scale)), 1.0)


def _is_near(factor: float, other: float) -> bool:
    return math.isclose(factor, other, rel_tol=_ROUNDING)
