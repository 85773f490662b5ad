"""The `step` check: each step has the truth's loss and gradient, and the declared optimizer's update."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from runners.judge.assemble import Malformed
from runners.judge.compare import Comparer
from runners.judge.compare_parameters import compare_gradients
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, conclude, failures
from runners.judge.routing import read_routing, regrets
from runners.judge.split import unexpected_names
from runners.judge.steps import StandIn, Step, compare_own_norm, compare_updates
from runners.judge.updates import Replay
from runners.observe.pieces import Kind
from runners.phases import EXPORTED_AGAIN, FIRST_STEP, TRAINED, step_phase
from runners.result import CheckResult, Status


def judge(evidence: Evidence) -> CheckResult:
    cell, comparer, replay = evidence.cell, evidence.comparer("step"), Replay(evidence.cell)
    masters: Mapping[str, Tensor] = evidence.initial_masters()
    findings: list[Finding] = []
    norms = []
    for number in range(cell.num_steps):
        phase = step_phase(number)
        step = Step(evidence, evidence.ranks(phase), masters, cell.recipe.rate(number), evidence.shared.clip)
        findings += _judge_step(step, phase, comparer, replay)
        # After a wrong step the weights may be anything, and the reference may overflow at them.
        if failures(findings):
            return conclude("step", findings, comparer.series)
        masters = step.after
        norms.append(step.reported_norm or 0.0)
    if not any(map(cell.recipe.rate, range(cell.num_steps))):
        reason = (
            f"the rate is 0 in all {cell.num_steps} steps, so no update was tested; raise steps= or the rate"
        )
        return CheckResult(check="step", status=Status.ERROR, reason=reason)
    if cell.recipe.clips and max(norms) <= evidence.shared.clip:
        evidence.not_witnessed(f"the clip at {evidence.shared.clip:g}", "no gradient was that large")
    return conclude("step", [*findings, *_trained_weights(evidence, masters)], comparer.series)


def _judge_step(step: Step, phase: str, comparer: Comparer, replay: Replay) -> Iterator[Finding]:
    evidence, cell, recording = step.evidence, step.evidence.cell, step.recording
    routing, problems = read_routing(cell, recording, evidence.batch.num_tokens)
    yield from problems
    if phase != FIRST_STEP or not step.reports_gradients:
        comparer.reference = evidence.comparison.at(step.before, phase, routing)
    yield from regrets(cell, comparer.reference, phase, routing)
    yield from comparer.scalar(phase, Kind.LOSS, recording.pieces(Kind.LOSS))
    if cell.recipe.clips:
        yield from comparer.scalar(phase, Kind.GRAD_NORM, recording.pieces(Kind.GRAD_NORM))
        yield from compare_own_norm(comparer, step, phase)
    stand_in = None if step.reports_gradients else StandIn.of(comparer, phase)
    if step.reports_gradients:
        yield from compare_gradients(
            comparer, phase, evidence.gradient_reader(recording), f"gradient of {phase}"
        )
    yield from compare_updates(
        comparer, step, step.predictions(replay, stand_in), f"update of {phase}", stand_in
    )


def _trained_weights(evidence: Evidence, masters: Mapping[str, Tensor]) -> Iterator[Finding]:
    trained, source = evidence.ranks(TRAINED), evidence.source
    exported = evidence.ranks(EXPORTED_AGAIN) if evidence.cell.backend.export else None
    for name in [*masters, *(name for name in source.buffers if name in trained.names(Kind.WEIGHT))]:
        master = masters[name] if name in masters else source.read(name)
        try:
            drift = evidence.distance_from_cast(trained, Kind.WEIGHT, name, master)
            what = (
                "the weight is not its master, cast to the dtype"
                if name in masters
                else "training changed it"
            )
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
