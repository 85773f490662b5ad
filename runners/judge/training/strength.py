"""Asks whether a `step` that passed could have failed.

At the rates that people use, a few steps move a model by less than the floor. A forward pass on the old
weights would pass, and so would an update with no decay.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from runners.cell import Cell
from runners.declared.phases import step_phase
from runners.jobs.outputs import StrongerRun
from runners.judge.compare.activations import Comparer
from runners.judge.evidence import Evidence
from runners.judge.explain.causes import gradient_at
from runners.judge.findings import Finding
from runners.judge.floors.redraws import MOST_RAISED
from runners.judge.reference.optimizer import total_norm
from runners.judge.reference.tensors import floor_key
from runners.judge.training.decay import Decay, factor_to_see
from runners.observe import spill
from runners.observe.pieces import Kind
from runners.trace.reader import TracedStep

# How far a step should move the weights, so that even one small stale module shows: by so many of the dtype's
# rounding steps, and at least by the second figure. In bf16, our own recipe moves a miniature about that far.
_WANTED_MOVE, _LEAST_WANTED_MOVE = 50, 4e-3
_ENOUGH = 0.25  # of that
_UNSEEN_MOVE = 3e-7  # fp32 rounds a smaller one away
# Trained weights would not survive such a move. They go only so far that old ones fail by this many limits.
_ENOUGH_EXCESS, _WANTED_EXCESS = 2, 8
_IDLE_CLIP = 1e4  # a threshold this far above the norm only serves to log it
_STALE, _NO_DECAY, _NO_CLIP = "a forward pass on old weights", "a lost weight decay", "a wrong clip"


def movement(before: Mapping[str, Tensor], after: Mapping[str, Tensor], step: TracedStep) -> float:
    """A matrix's largest change in a step, over its RMS: the upper quartile of those near the top rate."""
    slow = {name for group in step.groups if group.rate < _ENOUGH * step.rate for name in group.names}
    names, shares = [name for name in before if name not in slow], []
    for name in [name for name in names if before[name].ndim > 1] or names:
        if change := spill.largest_difference(before[name], after[name]):
            size = max(spill.exact_norm(before[name]), spill.exact_norm(after[name]))
            shares.append(change * math.sqrt(before[name].numel()) / size)
    return sorted(shares)[3 * len(shares) // 4] if shares else 0.0


def stronger_run(
    evidence: Evidence,
    comparer: Comparer,
    moves: Sequence[float],
    decays: Sequence[Decay],
    reaches: Sequence[float],
    stale: Callable[[], Mapping[str, Tensor]],
) -> StrongerRun | None:
    """`moves` are each step's, and `reaches` each clip's norm over its threshold. See `stale_gradient`."""
    cell = evidence.cell
    # Whether some update is followed by a forward pass. An optimizer may choose its own rate.
    is_followed = any(step.rate for step in evidence.steps[:-1]) or any(moves[:-1])
    moved = max(_UNSEEN_MOVE, *(moves[:-1] if is_followed else moves))
    wanted = max(_LEAST_WANTED_MOVE, _WANTED_MOVE * torch.finfo(evidence.source.dtype).eps)
    stale_factor = 1.0 if moved >= _ENOUGH * wanted else wanted / moved
    if stale_factor > 1 and (not cell.model.miniature or cell.model.adapter):
        excess = _excess_of(evidence, comparer, stale()) if is_followed else _ENOUGH_EXCESS
        stale_factor = (
            1.0 if excess >= _ENOUGH_EXCESS else min(stale_factor, _WANTED_EXCESS / max(excess, 1e-9))
        )
    rate_factor = _rounded_up(stale_factor)
    levels_rates = _has_slow_group(evidence, rate_factor * moved / wanted)
    decay_factor = factor_to_see(decays, comparer.limits.scale, rate_factor)
    misses_stale = rate_factor > 1 or levels_rates or not is_followed
    clip_factor = _factor_to_reach_clip(evidence, reaches)
    if not misses_stale and decay_factor <= 1 and clip_factor == 1:
        return None
    return StrongerRun(
        rate_factor=rate_factor,
        decay_factor=_rounded_up(2 * decay_factor) if decay_factor > 1 else 1.0,
        clip_factor=clip_factor,
        levels_rates=levels_rates,
        steps=_fewest_steps(moves) if is_followed else cell.steps + 1,
        missed=_STALE if misses_stale else _NO_DECAY if decay_factor > 1 else _NO_CLIP,
    )


def _factor_to_reach_clip(evidence: Evidence, reaches: Sequence[float]) -> float:
    reach = max(reaches, default=math.inf)
    if reach > 1:
        return 1.0
    if _IDLE_CLIP * reach > 1 and evidence.job.can_lower_clip:
        return 1 / _rounded_up(4 / reach)
    last = evidence.steps[-1].first
    threshold = min((clip.threshold for clip in last.other_clips), default=last.clip)
    evidence.not_witnessed(f"the clip at {threshold:g}", "no gradient was that large")
    return 1.0


def _has_slow_group(evidence: Evidence, reach: float) -> bool:
    """Whether a script's slowest group stays too near, if the fastest goes this share of the wanted way."""
    shares = [
        min(group.rate for group in step.first.groups if group.rate) / step.rate
        for step in evidence.steps[:-1]
        if step.first.groups and step.rate > 0
    ]
    share = max(shares, default=1.0)
    return share < _ENOUGH and share * reach < _ENOUGH and not evidence.cell.recipe.levels_rates


def _fewest_steps(moves: Sequence[float]) -> int:
    """Two beyond the first large one. A long run at such rates would turn chaotic."""
    first_large = next(number for number, move in enumerate(moves) if 2 * move >= max(moves[:-1]))
    return min(len(moves), first_large + 3)


def stale_gradient(
    evidence: Evidence, comparer: Comparer, older: Mapping[str, Tensor], earlier: Mapping[str, Tensor]
) -> Mapping[str, Tensor]:
    """The last step's at `older`, the masters of the step before. That step's own is `earlier`."""
    number = evidence.cell.num_steps - 1
    batch, routing = evidence.steps[number].batch, comparer.reference.routing(step_phase(number))
    if earlier and not routing and not evidence.trace.chose_its_tokens:  # an engine repeats its batch
        return earlier
    return gradient_at(evidence, older, batch, routing)


def _excess_of(evidence: Evidence, comparer: Comparer, stale: Mapping[str, Tensor]) -> float:
    """By how many limits the last gradient would be off, if it were this one."""
    phase, reference = step_phase(evidence.cell.num_steps - 1), comparer.reference
    truth = {name: reference.tensor(phase, Kind.GRAD, name) for name in stale}
    distances = (spill.each_part(torch.dist, stale[name], truth[name]).norm().item() for name in stale)
    error = math.hypot(*distances) / (total_norm(truth) or math.inf)
    floor = max(reference.floors[floor_key(phase, Kind.GRAD_NORM)].rms, comparer.least_floor)
    return error / floor / comparer.limits.parameter


def without_disorder(cell: Cell, findings: list[Finding]) -> list[Finding]:
    """Leaves out the near misses of a 16-bit step at raised rates, where no stale weights explain them.

    Such steps can make all tokens look alike. Some gradients are then small differences of large terms, which
    each correct kernel rounds in its own way. The run at the cell's own rates has judged those gradients.
    """
    if not cell.recipe.is_raised or cell.dtype.num_bytes == 4:
        return findings
    return [finding for finding in findings if not 1 < finding.excess <= MOST_RAISED]


def _rounded_up(factor: float) -> float:
    """To one digit, so that it is the same on any machine and reads well."""
    unit = 10.0 ** math.floor(math.log10(factor))
    return math.ceil(factor / unit) * unit
