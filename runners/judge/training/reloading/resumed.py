"""Judges the optimizer steps that follow a load."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from runners.declared.phases import FIRST_STEP, continued_phase, step_phase
from runners.judge.compare.activations import Comparer
from runners.judge.compare.parameters import compare_gradients
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, failures
from runners.judge.floors.distances import at_least
from runners.judge.floors.parameter_floors import ParameterFloors
from runners.judge.reference.optimizer import Prediction, Replay, total_norm
from runners.judge.reference.tensors import Reference, floor_key
from runners.judge.training.steps import StandIn, Step, compare_updates
from runners.observe import spill
from runners.observe.pieces import Kind
from runners.recipe import NO_CLIP
from runners.trace.reader import Trace


def fresh_step(
    evidence: Evidence, comparer: Comparer, reloaded: Trace, saved: Mapping[str, Tensor]
) -> Iterator[Finding]:
    """After a load of the weights alone, the step is a new optimizer's first."""
    cell = evidence.cell
    before = {name: spill.keep(saved[name], torch.float32) for name in evidence.source.trained}
    step = Step(evidence, reloaded, continued_phase(0), before)
    stand_in = None if step.reports_gradients else StandIn.of(comparer, FIRST_STEP)
    if step.reports_gradients:
        yield from compare_gradients(comparer, FIRST_STEP, evidence.gradient_reader(step.recording))
    yield from compare_updates(comparer, step, step.predictions(Replay(cell), stand_in), "update", stand_in)


def resumed_steps(
    evidence: Evidence, comparer: Comparer, reloaded: Trace, reference_for: Callable[[Step], Reference]
) -> list[Finding]:
    """After a load with the optimizer's state, the steps are those of the run that was not interrupted."""
    cell = evidence.cell
    replay, masters = evidence.replayed or _replay_training(evidence)
    if cell.recipe.num_continued_steps == 1:
        replay.stop_keeping_state()
    replays, befores = (replay, replay.copy()), [masters, masters]
    findings: list[Finding] = []
    phases = [continued_phase(number) for number in range(cell.recipe.num_continued_steps)]
    for number, phase in enumerate(phases):
        resumed = Step(evidence, reloaded, phase, befores[0])
        unbroken = Step(evidence, evidence.trace, phase, befores[1])
        if missing := [name for name in evidence.source.trained if name not in unbroken.after]:
            return [broken(missing[0], "the run that saved did not report all of its master")]
        noun = f"update of {step_phase(cell.num_steps + number)}"
        truths = comparer.reference.gradients(FIRST_STEP)
        is_whole = all(name in unbroken.gradients or not truth.any() for name, truth in truths.items())
        if resumed.reports_gradients and is_whole:
            if number:
                comparer.reference = reference_for(resumed)
            findings += [*_gradients(comparer, resumed, unbroken), *_norm(comparer, resumed, unbroken)]
            findings += compare_updates(comparer, resumed, _corrected(resumed, unbroken, *replays), noun)
        else:
            findings += _updates_alone(comparer, resumed, unbroken, noun)
        if failures(findings):
            break
        befores = [resumed.after, unbroken.after]
    if not any(reloaded.step(phase).rate for phase in phases):
        evidence.not_witnessed("the reloaded optimizer's state", "the schedule's rate is 0 after the load")
    return findings


def _replay_training(evidence: Evidence) -> tuple[Replay, Mapping[str, Tensor]]:
    """The optimizer's state and the masters, as they were saved."""
    cell, replay = evidence.cell, Replay(evidence.cell)
    masters: Mapping[str, Tensor] = evidence.initial_masters()
    for number in range(cell.num_steps):
        step = Step(evidence, evidence.trace, step_phase(number), masters)
        for _ in step.predictions(replay):
            pass
        masters = step.after
    return replay, masters


def _gradients(comparer: Comparer, resumed: Step, unbroken: Step) -> list[Finding]:
    read = resumed.evidence.gradient_reader(resumed.recording)
    findings = compare_gradients(comparer, FIRST_STEP, read)
    if not failures(findings):
        return findings
    # A gradient that is just as wrong without the reload is a fault of training, which `grads` reports.
    comparer.suspects.clear()

    def unbroken_gradient(name: str) -> Tensor:
        return spill.keep(
            unbroken.gradients.get(name, torch.zeros(()).expand_as(unbroken.before[name])), torch.float64
        )

    return compare_gradients(comparer, FIRST_STEP, read, expected=unbroken_gradient)


def _norm(comparer: Comparer, resumed: Step, unbroken: Step) -> Iterator[Finding]:
    """The expected update is clipped by the norm that the run reports, so that norm is judged here."""
    if resumed.clip >= NO_CLIP or not resumed.reported_norm or not (own := total_norm(resumed.gradients)):
        return
    expected = [own]
    # A norm that is just as wrong without the reload is a fault of training, which `step` reports.
    if unbroken.reported_norm and (other := total_norm(unbroken.gradients)):
        expected.append(own * unbroken.reported_norm / other)
    error = min(abs(resumed.reported_norm / norm - 1) for norm in expected)
    floor = comparer.reference.floors[floor_key(FIRST_STEP, Kind.GRAD_NORM)].rms
    what = f"the gradient norm is {resumed.reported_norm:.7g}, but its own gradient has {own:.7g}"
    yield Finding("", what, error, at_least(floor, comparer.least_floor), comparer.limits.norm, rule="norm")


def _corrected(
    resumed: Step, unbroken: Step, ours: Replay, theirs: Replay
) -> Iterator[tuple[str, Prediction]]:
    """The uninterrupted run's updates, corrected for what the two runs' gradients differ by.

    They differ by rounding, and by near ties between experts. Adam can magnify both.
    """
    others = unbroken.predictions(theirs)
    for name, own in resumed.predictions(ours):
        if name not in unbroken.gradients:
            yield name, own
            continue
        other = next(prediction for found, prediction in others if found == name)
        shift = _update_of(unbroken, name).sub_(other.update)
        yield name, Prediction(own.update.add_(shift), own.rounded.add_(shift))


def _update_of(step: Step, name: str) -> Tensor:
    return spill.difference(step.after[name], step.before[name])


def _updates_alone(comparer: Comparer, resumed: Step, unbroken: Step, noun: str) -> list[Finding]:
    """With no gradients to correct by, the updates may differ by the floor of a gradient."""
    errors = comparer.reference.gradient_floors(FIRST_STEP)
    stand_in = StandIn({}, {}, ParameterFloors(comparer.parameters, errors, comparer.least_floor))
    updates = ((name, _update_of(unbroken, name)) for name in unbroken.after)
    return compare_updates(
        comparer, resumed, ((name, Prediction(u, u)) for name, u in updates), noun, stand_in
    )
