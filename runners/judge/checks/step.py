"""The `step` check: each step has the truth's loss and gradient, and the declared optimizer's update."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

from torch import Tensor

from runners.declared.phases import EXPORTED_AGAIN, TRAINED, step_phase
from runners.judge.assemble import Malformed
from runners.judge.compare.activations import Comparer
from runners.judge.compare.routing import read_routing
from runners.judge.compare.split import unexpected_names
from runners.judge.evidence import Evidence
from runners.judge.explain.causes import gradient_cause
from runners.judge.findings import Finding, broken, conclude, explained, failures
from runners.judge.reference.optimizer import total_norm
from runners.judge.training.downhill import Downhill
from runners.judge.training.hand_clip import HandClip, read_hand_clip
from runners.judge.training.merged import compare_merged
from runners.judge.training.other_clips import compare_other_clips
from runners.judge.training.router_bias import compare_router_biases, router_biases
from runners.judge.training.stale import stale_weights
from runners.judge.training.step_pass import compare_pass
from runners.judge.training.steps import StandIn, Step, compare_updates
from runners.judge.training.strength import movement, stale_gradient, stronger_run, without_disorder
from runners.judge.training.updates import Updates, with_update_cause
from runners.notes import not_tested, not_witnessed
from runners.observe.pieces import Kind
from runners.recipe import NO_CLIP
from runners.result import Cause, CheckResult, Status


def judge(evidence: Evidence) -> CheckResult:
    cell, comparer = evidence.cell, evidence.comparer("step")
    updates, by_hand = Updates(evidence), read_hand_clip(evidence)
    masters: Mapping[str, Tensor] = evidence.initial_masters()
    before = older = masters  # the masters before the latest step, and before the one before it
    findings: list[Finding] = []
    biases = router_biases(evidence)
    of_biases = list(compare_router_biases(evidence, biases[-1])) if biases[-1] else []
    downhill, moves, decays, reaches = Downhill(updates.loaded), [], [], []
    for number in range(cell.num_steps):
        phase = step_phase(number)
        older, before = before, masters
        earlier = comparer.reference.gradients(step_phase(number - 1)) if number else {}
        step = Step(evidence, evidence.trace, phase, masters)
        findings += _judge_step(step, number, comparer, updates, by_hand, older, biases[number])
        # A wrong bias would show as wrong routing in the next step, which names the cause less well.
        if not (number or failures(findings)):
            findings += of_biases
        if evidence.trace.chose_its_tokens and not failures(findings):
            findings += downhill.findings(step, phase)
        # After a wrong step the weights may be anything, and the reference may overflow at them.
        if failures(findings):
            return conclude("step", findings, comparer.series)
        masters = {**before, **step.after}
        moves.append(movement(before, masters, step.traced))
        if step.rate >= max(other.rate for other in evidence.steps):
            decays = step.decays
        reaches += step.clip_reaches
        if step.clip < NO_CLIP:
            reaches.append(
                (step.reported_norm or total_norm(step.gradients)) / step.clip if step.clip else math.inf
            )
    obstacle = updates.obstacle or by_hand.obstacle
    if step.reports_gradients and not obstacle and cell.saves_and_reloads:
        evidence.replayed = updates.replay, masters
    if not obstacle and not any(traced.rate for traced in evidence.steps) and not any(moves):
        reason = (
            f"the rate is 0 in all {cell.num_steps} steps, so no update was tested; raise steps= or the rate"
        )
        return CheckResult(check="step", status=Status.ERROR, reason=reason)
    stale = partial(stale_gradient, evidence, comparer, older, earlier)
    stronger = None if obstacle else stronger_run(evidence, comparer, moves, decays, reaches, stale)
    if not obstacle and (cell.recipe.is_raised or not stronger):
        findings += downhill.idle(step)
    if not obstacle:
        evidence.notes += _notes(step, by_hand)
    findings += _trained_weights(evidence, {**masters, **biases[-1]})
    if cell.model.adapter and not failures(findings):
        merged = compare_merged(evidence, comparer, masters)
        if evidence.trace.chose_its_tokens and (wrong := failures(merged)):
            reason = (
                f"the script is stopped before it merges, and peft's merge alone goes wrong: {wrong[0].what}"
            )
            return CheckResult(check="step", status=Status.UNJUDGED, where=wrong[0].where, reason=reason)
        findings += merged
    result = conclude("step", findings, comparer.series)
    if result.status is Status.FAIL or result.cause is Cause.NO_FLOOR:
        return result
    if obstacle:
        reason = f"the truth cannot follow {obstacle}. Each step's loss and gradient were right"
        return CheckResult(check="step", status=Status.UNJUDGED, reason=reason)
    # Autocast rounds a small update of 16-bit values away, while the truth follows it. A larger one survives.
    is_rounded_away = stronger and cell.autocasts and stronger.rate_factor > 1
    if stronger and (is_rounded_away or result.cause is not Cause.NOISY_FLOOR):
        evidence.stronger_run = stronger
        reason = f"its steps could have missed {stronger.missed}"
        return result.but(status=Status.UNJUDGED, reason=reason, cause=None)
    return result


def _notes(step: Step, by_hand: HandClip) -> Iterator[str]:
    script = step.evidence.cell.backend.name
    for name in sorted({other.class_name for other in step.other_optimizers}):
        yield not_tested(
            f"In {script}, {name} was compared only with itself, on whole tensors on one rank. "
            "A fault in that class is on both sides."
        )
    if by_hand.is_idle:
        yield not_witnessed(script, "its own clip, because no gradient was that large")
    if by_hand.description:
        yield f"{script} clips in its own code, {by_hand.description}. That was read off its gradients."


def _judge_step(
    step: Step,
    number: int,
    comparer: Comparer,
    updates: Updates,
    by_hand: HandClip,
    older: Mapping[str, Tensor],
    biases: Mapping[str, Tensor],
) -> list[Finding]:
    evidence, cell, recording = step.evidence, step.evidence.cell, step.recording
    phase, traced = step_phase(number), step.traced
    routing, problems = read_routing(cell, recording, traced.batch.num_tokens)
    found = compare_pass(step, number, comparer, routing, biases)
    compared, gradients, is_finite = found.of_forward, found.of_gradients, found.is_finite
    stand_in = None if step.reports_gradients else StandIn.of(comparer, phase)
    cause = gradient_cause(evidence, comparer, number, step.before) if failures(gradients) else None
    follows_update = any(earlier.rate for earlier in evidence.steps[:number])
    if not cause and follows_update and gradients and is_finite and failures([*compared, *gradients]):
        cause = stale_weights(evidence, comparer, number, step.before, older)
        compared = explained(compared, cause)
    if not cause:
        compared, gradients = without_disorder(cell, compared), without_disorder(cell, gradients)
    measured = [*gradients, *(step.missing_masters(phase) if traced.first.needs_masters else ())]
    # Skip the update if a script's gradient has already failed, or if the gradient has a NaN. The floor would
    # then be NaN too, and read as an overflow of the reference.
    if is_finite and not (evidence.trace.chose_its_tokens and failures(measured)):
        measured += step.left_out()
        clipping = without_disorder(cell, found.of_clip)
        clipping += [*by_hand.findings, *compare_other_clips(step, phase)]
        measured = [*clipping, *measured]
        if not (evidence.trace.chose_its_tokens and failures(clipping)):
            measured += _judge_updates(step, number, comparer, updates, stand_in)
    return [*problems, *evidence.unfrozen(recording), *compared, *explained(measured, cause)]


def _judge_updates(
    step: Step, number: int, comparer: Comparer, updates: Updates, stand_in: StandIn | None
) -> list[Finding]:
    noun = f"update of {step_phase(number)}"
    findings = compare_updates(comparer, step, updates.predictions(step, stand_in), noun, stand_in)
    return with_update_cause(findings, step, number)


def _trained_weights(evidence: Evidence, masters: Mapping[str, Tensor]) -> Iterator[Finding]:
    trained, source = evidence.ranks(TRAINED), evidence.source
    is_exported = evidence.cell.backend.export and not evidence.cell.model.adapter
    exported = evidence.ranks(EXPORTED_AGAIN) if is_exported else None
    for name in [*source.shapes, *(name for name in source.buffers if name in trained.names(Kind.WEIGHT))]:
        master = masters[name] if name in masters else source.read(name)
        try:
            drift = evidence.distance_from_cast(trained, Kind.WEIGHT, name, master)
            what = "training changed it"
            if name in masters:
                what = "the weight is not its master, cast to the dtype"
            elif name in source.shapes:
                what += ", though it is frozen"
            yield Finding(name, what, drift, max_abs=drift)
            if exported:
                drift = evidence.distance_from_cast(exported, Kind.WEIGHT, name, master)
                is_stale = drift and not evidence.distance_from_cast(
                    exported, Kind.WEIGHT, name, source.read(name)
                )
                what = (
                    "the weight from before training" if is_stale else f"a weight that is off by {drift:.3g}"
                )
                yield Finding(name, f"after the last step, the export returns {what}", drift, max_abs=drift)
        except Malformed as problem:
            yield broken(name, f"after the last step, {problem}")
    if exported:
        yield from unexpected_names(exported.names(Kind.WEIGHT), source.tensors)
