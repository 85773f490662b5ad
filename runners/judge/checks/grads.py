"""The `grads` check: each gradient matches the truth's, after the engine's own reductions."""

from runners.declared.phases import FIRST_STEP
from runners.judge.compare.parameters import compare_gradients
from runners.judge.compare.split import unexpected_names
from runners.judge.evidence import Evidence
from runners.judge.explain.causes import gradient_cause
from runners.judge.findings import conclude, explained, failures
from runners.observe.pieces import Kind
from runners.result import CheckResult


def judge(evidence: Evidence) -> CheckResult:
    comparer, recording = evidence.comparer("grads"), evidence.ranks(FIRST_STEP)
    findings = compare_gradients(comparer, FIRST_STEP, evidence.gradient_reader(recording))
    if failures(findings):
        findings = explained(findings, gradient_cause(evidence, comparer, 0, None))
    findings += [
        *unexpected_names(recording.names(Kind.GRAD), evidence.source.shapes),
        *evidence.unfrozen(recording),
    ]
    return conclude("grads", findings + failures(evidence.routing_findings(FIRST_STEP)), comparer.series)
