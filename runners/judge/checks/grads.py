"""The `grads` check: each gradient matches the truth's, after the engine's own reductions."""

from collections.abc import Iterator

from runners.declared.phases import FIRST_STEP
from runners.declared.runs import DROPOUT
from runners.judge.compare.parameters import compare_gradients
from runners.judge.compare.split import unexpected_names
from runners.judge.evidence import Evidence
from runners.judge.explain.causes import gradient_cause
from runners.judge.findings import Finding, broken, conclude, explained, failures
from runners.judge.training.hand_clip import unless_a_factor
from runners.observe.pieces import Kind
from runners.result import CheckResult
from runners.trace.mask_record import read_masks


def judge(evidence: Evidence) -> CheckResult:
    comparer, recording = evidence.comparer("grads"), evidence.ranks(FIRST_STEP)
    findings = compare_gradients(comparer, FIRST_STEP, evidence.gradient_reader(recording))
    if failures(findings):
        findings = explained(findings, gradient_cause(evidence, comparer, 0, None))
    findings += [
        *unexpected_names(recording.names(Kind.GRAD), evidence.source.shapes),
        *evidence.unfrozen(recording),
        *_other_masks(evidence),
    ]
    result = conclude("grads", findings + failures(evidence.routing_findings(FIRST_STEP)), comparer.series)
    return unless_a_factor(result, evidence)


def _other_masks(evidence: Evidence) -> Iterator[Finding]:
    if not (trace := evidence.traces.get(DROPOUT)):
        return
    if trace.obstacle:
        evidence.not_witnessed("the masks of its recomputation", f"matrix cannot follow {trace.obstacle}")
        return
    for record in read_masks(evidence.job.traces[DROPOUT], trace.layout.num_ranks):
        if record.others:
            yield broken(
                record.others[0],
                f"with dropout on, recomputation draws other masks than the first pass "
                f"({len(record.others)} of {record.num_redrawn}), so the gradient is not that of the loss; "
                "restore the random state before it, as checkpoint's preserve_rng_state=True does",
            )
