"""Runs `step` again with larger rates or more steps, where it would have passed a fault."""

from collections.abc import Callable
from dataclasses import replace

from runners.backends.spec import spec_of
from runners.cell import Cell
from runners.execute.measurement import Measurement
from runners.jobs.outputs import StrongerRun
from runners.result import CheckResult, Status

# A factor can fall short where rounding hid how far the weights moved, as early in a long warm-up.
_MAX_RUNS = 3


def strengthened(cell: Cell, first: Measurement, measure: Callable[[Cell, int], Measurement]) -> Measurement:
    """`measure` gets a cell and the number of the run. Only an `unjudged` result of `step` is replaced."""
    last, wanted = first, None
    for number in range(1, _MAX_RUNS + 1):
        if not last.judged.stronger_run or last.results["step"].status is not Status.UNJUDGED:
            break
        wanted = _on_top_of(wanted, last.judged.stronger_run)
        scale = last.lowered_scale or cell.dtype.loss_scale
        last = measure(_stronger(cell.but(dtype=cell.dtype.but(loss_scale=scale)), wanted), number)
    if not wanted:
        return first
    assert first.judged.stronger_run
    how = _describe(cell, wanted)
    result = _joined(first.results["step"], last.results["step"], how)
    missed = first.judged.stronger_run.missed
    note = f"On {cell.backend.in_notes}, `step` could have missed {missed}, so it ran again {how}."
    return replace(
        first,
        results=first.results | {"step": result},
        notes=(*first.notes, note),
        failed_log=first.failed_log or last.failed_log,
    )


def _on_top_of(earlier: StrongerRun | None, more: StrongerRun) -> StrongerRun:
    if not earlier:
        return more
    return more.but(
        rate_factor=earlier.rate_factor * more.rate_factor,
        decay_factor=earlier.decay_factor * more.decay_factor,
        clip_factor=earlier.clip_factor * more.clip_factor,
        levels_rates=earlier.levels_rates or more.levels_rates,
    )


def _stronger(cell: Cell, wanted: StrongerRun) -> Cell:
    spec = spec_of(cell.backend)
    recipe = cell.recipe.but(is_raised=wanted.rate_factor > 1 or wanted.levels_rates)
    backend = cell.backend
    if wanted.clip_factor < 1 and recipe.clip and spec.clip_option:
        recipe = recipe.but(clip=wanted.clip_factor * recipe.clip)
        backend = backend.but(options=backend.options | {spec.clip_option: recipe.clip})
    cell = cell.but(backend=backend, checks=("step",), twin=None, steps=wanted.steps, recipe=recipe)
    if recipe.rates:  # a schedule lists its rates for the cell's steps
        recipe = recipe.but(rates=spec.recipe(cell).rates)
    elif not spec.runs_itself:
        # An engine that takes these from the recipe needs no optimizer of torch's to have them raised.
        raised = recipe.but(
            lr=wanted.rate_factor * recipe.lr, weight_decay=wanted.decay_factor * recipe.weight_decay
        )
        read = spec.recipe(cell.but(recipe=raised))
        if (read.lr, read.weight_decay) == (raised.lr, raised.weight_decay):
            return cell.but(recipe=raised)
    factors = wanted.model_dump(exclude={"steps", "missed"})
    return cell.but(recipe=recipe.but(**factors))


def _describe(cell: Cell, wanted: StrongerRun) -> str:
    changes = []
    if wanted.levels_rates:
        changes.append("every group at the rate of the fastest")
    if wanted.rate_factor > 1:
        changes.append(f"every learning rate multiplied by {wanted.rate_factor:,.0f}")
    if wanted.decay_factor > 1:
        changes.append(f"the weight decay multiplied by {wanted.decay_factor:,.0f}")
    if wanted.clip_factor < 1:
        changes.append(f"the clip's threshold divided by {1 / wanted.clip_factor:,.0f}")
    if wanted.steps > cell.steps:
        changes.append(f"{wanted.steps} steps")
    return f"with {' and '.join(changes)}"


def _joined(weak: CheckResult, strong: CheckResult, how: str) -> CheckResult:
    if strong.status is Status.FAIL:
        return strong.but(reason=f"{strong.reason}; {how}")
    if strong.status is not Status.PASS:
        return weak.but(reason=f"{weak.reason}, and a run {how} gave no verdict: {strong.reason}")
    # The limits were calibrated at the cell's own rates, so that run's figures are reported.
    if weak.ratio is None:  # fp32 rounded its updates away
        weak = strong.but(reason=weak.reason)
    return weak.but(status=Status.PASS, reason=f"{weak.reason}; it also passed {how}")
