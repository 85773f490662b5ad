"""Compares a script's steps after it resumed with those of its run that was not interrupted."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from runners.declared.phases import FIRST_STEP, step_phase
from runners.declared.runs import RELOAD, UNBROKEN
from runners.judge.assemble import Malformed
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken
from runners.judge.floors.distances import LEAST_IN_EPS
from runners.judge.reference.tensors import floor_key
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.recipe import STEPS_AFTER_RELOAD
from runners.trace.reader import TracedStep
from runners.trace.resume_record import StartOfStep, read_starts

# The share by which two updates from one state may differ. An optimizer magnifies the noise of a gradient.
_WITH_EQUAL_GRADIENTS, _WITH_NOISY_GRADIENTS = 1e-5, 0.5
_LEAST_GRADIENT_FLOOR = LEAST_IN_EPS * 2.0**-23


class CannotShow(Exception):
    """These runs could not show a resume that loses something. The message says what to change."""


@dataclass(frozen=True)
class _Step:
    traced: TracedStep
    ranks: tuple[StartOfStep, ...]

    @property
    def num_skipped(self) -> int:
        return len(self.traced.first.skipped_scales)


def _weights(resumed: _Step, unbroken: _Step) -> str | None:
    for ours, theirs in zip(resumed.ranks, unbroken.ranks, strict=True):
        for noun, own, expected in (
            ("weights", ours.weights, theirs.weights),
            ("master weights", ours.masters, theirs.masters),
        ):
            if others := [name for name in expected if own.get(name) != expected[name]]:
                return f"the {noun} ({len(others)} of {len(expected)} differ, first {others[0]})"
    return None


def _moments(resumed: _Step, unbroken: _Step) -> str | None:
    for ours, theirs in zip(resumed.ranks, unbroken.ranks, strict=True):
        for key in sorted(ours.moments | theirs.moments):
            own, expected = ours.moments.get(key, 0.0), theirs.moments.get(key, 0.0)
            if not math.isclose(own, expected, rel_tol=1e-9):
                how = f"has the size {own:.7g}, not {expected:.7g}" if own else "is empty"
                return f"the moments (the optimizer's {key} {how})"
    return None


def _schedule(resumed: _Step, unbroken: _Step) -> str | None:
    for own, expected in zip(resumed.traced.groups, unbroken.traced.groups, strict=False):
        if not math.isclose(own.rate, expected.rate, rel_tol=1e-6):
            return f"the schedule (a learning rate of {own.rate:.7g}, not {expected.rate:.7g})"
    return None


def _settings(resumed: _Step, unbroken: _Step) -> str | None:
    if _schedule(resumed, unbroken):  # which may move the momentum too
        return None
    for own, expected in zip(resumed.traced.groups, unbroken.traced.groups, strict=False):
        if own.recipe and expected.recipe:
            ours, theirs = dict(own.recipe), dict(expected.recipe)
            if keys := [key for key in ours if key != "lr" and ours[key] != theirs[key]]:
                return f"the optimizer's settings ({keys[0]} is {ours[keys[0]]}, not {theirs[keys[0]]})"
    return None


def _data(resumed: _Step, unbroken: _Step) -> str | None:
    ours, theirs = ([one.ids for one in step.traced.batch.documents] for step in (resumed, unbroken))
    return None if ours == theirs else "the place in the data (it trains on other documents)"


def _random_state(resumed: _Step, unbroken: _Step) -> str | None:
    pairs = enumerate(zip(resumed.ranks, unbroken.ranks, strict=True))
    ranks = [rank for rank, (ours, theirs) in pairs if ours.random_state != theirs.random_state]
    return f"the random state (dropout draws other masks on rank {ranks[0]})" if ranks else None


_PARTS: tuple[Callable[[_Step, _Step], str | None], ...] = (
    _weights,
    _moments,
    _schedule,
    _settings,
    _data,
    _random_state,
)


def _lost(resumed: _Step, unbroken: _Step) -> list[str]:
    return [what for part in _PARTS if (what := part(resumed, unbroken))]


def resume_findings(evidence: Evidence) -> list[Finding]:
    """Raises `CannotShow` only if nothing was seen to be lost."""
    unbroken, resumed = _steps_of(evidence, UNBROKEN), _steps_of(evidence, RELOAD)
    first, most = resumed[0], evidence.cell.steps
    number = _steps_before(first, unbroken)
    if not number:
        if first.num_skipped < unbroken[0].num_skipped:
            raise CannotShow("each step before the checkpoint overflowed; resume from a later one")
        what = (
            "the script started from the beginning: it ignored the words of `resume_with`, or had saved no "
            f"checkpoint that they name by step {most}"
        )
        return [broken("step 1", what)]
    following = unbroken[number:]
    if len(unbroken) <= most and _weights(first, following[0]) and _data(first, following[0]):
        following = []  # it may have resumed from the end
    if following and (findings := _compare(number, resumed, following)):
        return findings
    if min(len(following), len(resumed)) < STEPS_AFTER_RELOAD:
        raise CannotShow("the script ends too soon after its checkpoint; give it more steps or more data")
    if not _weights(following[0], unbroken[0]):
        raise CannotShow(
            f"the checkpoint of step {number} still has the first weights, as after a step at a learning "
            "rate of 0, so a resume that loses them would pass; have `resume_with` name a later one"
        )
    if not any(_schedule(step, unbroken[0]) for step in unbroken):
        evidence.not_witnessed("a resumed schedule", "the learning rate is the same in every step")
    return list(_compare_update(evidence, number))


def _steps_of(evidence: Evidence, run: str) -> list[_Step]:
    trace = evidence.traces[run]
    if trace.obstacle:
        raise CannotShow(f"with its dropout on, matrix cannot follow {trace.obstacle}")
    starts = read_starts(evidence.job.traces[run], trace.layout.num_ranks)
    return [_Step(*pair) for pair in zip(trace.steps, starts, strict=False)]


def _steps_before(first: _Step, unbroken: list[_Step]) -> int:
    """The step of the checkpoint. The words need not name it, so it is found from what was restored."""

    def likeness(number: int) -> tuple[bool, int, int]:
        step = unbroken[number]
        has_trained_weights = not _weights(first, step) and bool(_weights(step, unbroken[0]))
        return has_trained_weights, -len(_lost(first, step)), -number

    return max(range(len(unbroken)), key=likeness)


def _compare(number: int, resumed: list[_Step], following: list[_Step]) -> list[Finding]:
    lost = _lost(resumed[0], following[0])
    if resumed[0].num_skipped > following[0].num_skipped:
        # The batches that it dropped explain the rest.
        lost = ["the loss scale (it overflows, and skips steps)"]
    # A scheduler that was not restored shows only once it has stepped.
    for ours, theirs in zip(resumed[1:], following[1:], strict=False):
        parts = [] if _schedule(resumed[0], following[0]) else [_schedule]
        # A script may sample its data from the model, whose weights a GPU's noise has moved by now.
        if not lost and not _weights(ours, theirs):
            parts += [_data, _random_state]
        lost += [what for part in parts if (what := part(ours, theirs))]
    if not lost:
        return []
    return [broken(f"step {number + 1}", f"the resumed run has lost {'; and '.join(lost)}")]


def _compare_update(evidence: Evidence, number: int) -> Iterator[Finding]:
    """Catches state that lies elsewhere, such as in a generator of the script's, or in the wrong order."""
    unbroken, where = evidence.traces[UNBROKEN], f"step {number + 1}"
    ours, theirs = evidence.traces[RELOAD].open(FIRST_STEP), unbroken.open(step_phase(number))
    before = unbroken.open(step_phase(number - 1))
    error = _distance(evidence, Kind.GRAD, ours, theirs, None)
    floor = max(evidence.reference.floors[floor_key(FIRST_STEP, Kind.GRAD_NORM)].rms, _LEAST_GRADIENT_FLOOR)
    what = (
        f"with the same weights and data, the resumed run's gradient is {error:.2%} off: it has lost other "
        "state, such as that of a generator of its own"
    )
    gradient = Finding(where, what, error, floor, evidence.cell.limits.parameter)
    yield gradient
    if gradient.excess <= 1:
        allowed = _WITH_NOISY_GRADIENTS if error else _WITH_EQUAL_GRADIENTS
        error = _distance(evidence, Kind.MASTER, ours, theirs, before)
        what = "the resumed run has lost the moments or the optimizer's settings"
        yield Finding(where, f"{what} (its update is {error:.2%} off)", error, allowed, 1.0)


def _distance(
    evidence: Evidence, kind: Kind, ours: Recording, theirs: Recording, origin: Recording | None
) -> float:
    """Over all parameters, as a share of how far `theirs` is from the origin."""
    errors, sizes = [], []
    for name in evidence.source.trained:
        expected = _values(evidence, theirs, kind, name)
        errors.append((_values(evidence, ours, kind, name) - expected).norm().item())
        sizes.append((expected - (_values(evidence, origin, kind, name) if origin else 0)).norm().item())
    error, size = math.hypot(*errors), math.hypot(*sizes)
    return error / size if size else (math.inf if error else 0.0)


def _values(evidence: Evidence, recording: Recording, kind: Kind, name: str) -> Tensor:
    try:
        return evidence.parameter(recording, kind, name).values
    except Malformed:  # a parameter that the loss does not reach has no gradient
        return torch.zeros((), dtype=torch.float64)
