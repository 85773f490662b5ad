"""The `step` check: each step has the truth's loss and gradient, and the declared optimizer's update."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from runners.judge.assemble import Malformed
from runners.judge.causes import gradient_cause
from runners.judge.compare import Comparer
from runners.judge.compare_parameters import compare_gradients
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, conclude, explained, failures, noise_that_hides_everything
from runners.judge.losses import compare_loss
from runners.judge.merged import compare_merged
from runners.judge.routing import read_routing, regrets
from runners.judge.split import unexpected_names
from runners.judge.steps import StandIn, Step, compare_clip, compare_updates, missing_masters
from runners.judge.updates import Replay
from runners.observe import spill
from runners.observe.pieces import Kind
from runners.phases import EXPORTED_AGAIN, FIRST_STEP, TRAINED, step_phase
from runners.recipe import NO_CLIP
from runners.result import CheckResult, Status


def judge(evidence: Evidence) -> CheckResult:
    cell, comparer, replay = evidence.cell, evidence.comparer("step"), Replay(evidence.cell)
    masters: Mapping[str, Tensor] = evidence.initial_masters()
    findings: list[Finding] = []
    has_clipped = False
    for number in range(cell.num_steps):
        plan = evidence.plan[number]
        step = Step(evidence, evidence.ranks(step_phase(number)), masters, plan.rate, plan.clip, plan.recipes)
        findings += _judge_step(step, number, comparer, replay)
        # After a wrong step the weights may be anything, and the reference may overflow at them.
        if failures(findings):
            return conclude("step", findings, comparer.series)
        masters = step.after
        has_clipped |= (step.reported_norm or 0.0) > plan.clip
    obstacle = next(filter(None, (plan.obstacle for plan in evidence.plan)), None)
    if step.reports_gradients and not obstacle and cell.saves_and_reloads:
        evidence.replayed = replay, masters
    if not obstacle and not any(map(cell.recipe.rate, range(cell.num_steps))):
        reason = (
            f"the rate is 0 in all {cell.num_steps} steps, so no update was tested; raise steps= or the rate"
        )
        return CheckResult(check="step", status=Status.ERROR, reason=reason)
    if (clip := evidence.plan[-1].clip) < NO_CLIP and not (has_clipped or obstacle):
        evidence.not_witnessed(f"the clip at {clip:g}", "no gradient was that large")
    findings += _trained_weights(evidence, masters)
    if cell.model.adapter and not failures(findings):
        findings += compare_merged(evidence, comparer, masters)
    result = conclude("step", findings, comparer.series)
    noise = noise_that_hides_everything(findings)
    if evidence.batch.is_recorded and noise and "update" in noise[1]:
        rate = max(plan.rate for plan in evidence.plan)
        obstacle = f"updates at a rate of {rate:.2g}, which fp32 rounds away; shorten the script's warm-up"
    if obstacle and result.status is not Status.FAIL:
        reason = f"the truth cannot follow {obstacle}. Each step's loss and gradient were right"
        return CheckResult(check="step", status=Status.UNSUPPORTED, reason=reason)
    return result


def _judge_step(step: Step, number: int, comparer: Comparer, replay: Replay) -> list[Finding]:
    evidence, cell, recording = step.evidence, step.evidence.cell, step.recording
    phase, plan = step_phase(number), evidence.plan[number]
    routing, problems = read_routing(cell, recording, plan.batch.num_tokens)
    if phase != FIRST_STEP or not step.reports_gradients:
        comparer.reference = evidence.comparison.at(step.before, phase, routing, plan.batch)
    comparer.batch = plan.batch
    findings = [*problems, *evidence.unfrozen(recording), *regrets(cell, comparer.reference, phase, routing)]
    findings += compare_loss(evidence, comparer, number)
    stand_in, gradients = None if step.reports_gradients else StandIn.of(comparer, phase), []
    if step.reports_gradients:
        gradients = compare_gradients(
            comparer, phase, evidence.gradient_reader(recording), f"gradient of {phase}"
        )
    measured = [*gradients, *(missing_masters(step, phase) if plan.needs_masters else ())]
    # Of a script, the update says no more about a gradient that is already wrong. Nor does one that follows
    # from a NaN, whose floor would be NaN too and read as an overflow of the reference.
    is_finite = not failures(gradients) or all(map(spill.is_finite, step.gradients.values()))
    if is_finite and not (plan.obstacle or (plan.batch.is_recorded and failures(measured))):
        updates = compare_updates(
            comparer, step, step.predictions(replay, stand_in), f"update of {phase}", stand_in
        )
        measured = [*compare_clip(comparer, step, phase, plan.kept), *measured, *updates]
    if failures(gradients):
        measured = explained(measured, gradient_cause(evidence, comparer, number, step.before))
    return findings + measured


def _trained_weights(evidence: Evidence, masters: Mapping[str, Tensor]) -> Iterator[Finding]:
    trained, source = evidence.ranks(TRAINED), evidence.source
    is_exported = evidence.cell.backend.export and not evidence.cell.model.adapter
    exported = evidence.ranks(EXPORTED_AGAIN) if is_exported else None
    for name in [*source.shapes, *(name for name in source.buffers if name in trained.names(Kind.WEIGHT))]:
        master = masters[name] if name in masters else source.read(name)
        try:
            drift = evidence.distance_from_cast(trained, Kind.WEIGHT, name, master)
            what = "the weight is not its master, cast to the dtype"
            if name not in masters:
                what = "training changed it" + ", though it is frozen" * (name in source.shapes)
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
