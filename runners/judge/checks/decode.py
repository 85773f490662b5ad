"""The `decode` check: what an engine generates through its cache has the truth's log-probabilities."""

from runners.declared.phases import DECODE, RESCORED
from runners.judge.evidence import Evidence
from runners.judge.findings import broken, conclude, failures
from runners.judge.generation.mismatches import mismatches
from runners.judge.generation.rollouts import Scoring, note_what_was_not_crossed
from runners.notes import Note, not_tested
from runners.result import CheckResult, Status


def judge(evidence: Evidence) -> CheckResult:
    rollout, backend = evidence.trace.rollout(DECODE), evidence.cell.backend
    note_what_was_not_crossed(evidence, rollout)
    evidence.release_comparison()
    rescored = evidence.ranks(RESCORED) if evidence.has(RESCORED) else None
    # An engine's `generate` gives the model's own. A server may give any, unless its file says which.
    expected = "raw" if rescored else backend.log_probs
    cell, request = evidence.cell.but(checks=("decode",)), rollout.request
    scoring = Scoring(evidence, cell, evidence.source, rollout, evidence.ranks(DECODE), expected)
    findings, comparer = scoring.compare("decode")
    taken = request.describe(scoring.form)
    if expected and scoring.form != request.simplest(expected) and not failures(findings):
        what = f"the log-probabilities were taken {taken}, and not {request.describe(expected)}"
        findings.append(broken("generated token 1", what))
    result = conclude("decode", findings, comparer.series)
    if result.status is Status.PASS and scoring.blindness:
        return CheckResult(check="decode", status=Status.UNJUDGED, reason=scoring.blindness)
    if result.status is Status.PASS and not expected:
        evidence.notes.append(Note(f"{backend.in_notes} gives {scoring.form} log-probabilities, {taken}."))
    if backend.sampler:
        whose = f"the trainer's own generation, and not that of its sampler {backend.sampler}"
        evidence.notes.append(not_tested(f"In {backend.in_notes}, decode is {whose}, which sync judges."))
        result = result.but(reason="; ".join(filter(None, [result.reason, f"this is {whose}"])))
    return result.but(mismatches=mismatches(scoring, rescored, "raw"))
