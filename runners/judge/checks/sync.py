"""The `sync` check: a sampler that has served the old weights gets the trained ones."""

from collections.abc import Iterator

from runners.declared.phases import DECODE, FORWARD, SYNCED
from runners.declared.runs import RESCORE, SAMPLER
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, conclude, explained, failures
from runners.judge.generation.handover import trained_weights
from runners.judge.generation.rollouts import Scoring, note_what_was_not_crossed
from runners.judge.witness.setup import dtype_contradictions
from runners.models.checkpoint.source import open_source
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.result import CheckResult, Status


def judge(evidence: Evidence) -> CheckResult:
    cell = evidence.cell
    if findings := trained_weights(cell, evidence.source, evidence.trace)[1]:
        return conclude("sync", findings, first=True)
    evidence.release_comparison()
    sampler, trace = cell.sampler_cell, evidence.traces[SAMPLER]
    recording, rollout = trace.recording(SYNCED), trace.rollout(SYNCED)
    note_what_was_not_crossed(evidence, rollout)
    scoring = Scoring(evidence, sampler, open_source(sampler, trace.first.update), rollout, recording)
    findings, comparer = scoring.compare("sync")
    stale, before = failures(_weights(recording)), scoring.truth_at(evidence.source)
    if failures(findings) and not stale:
        is_old = scoring.agree(scoring.sampled, before)
        findings = explained(
            findings, "it still serves the old weights" if is_old else _cause(evidence, recording)
        )
    (work,) = trace.product_counts(DECODE)
    findings += dtype_contradictions(evidence, [("the sampler", work)], " in its sampler")
    result = conclude("sync", stale or findings, comparer.series, first=bool(stale))
    if result.status is Status.PASS and scoring.agree(before, scoring.truth):
        reason = "training changed the model so little that a stale sampler would pass; raise lr="
        return CheckResult(check="sync", status=Status.ERROR, reason=reason)
    rescored = evidence.traces[RESCORE]
    return result.but(
        mismatches=scoring.mismatches(rescored.open(FORWARD) if rescored.has(FORWARD) else None)
    )


def _weights(recording: Recording) -> Iterator[Finding]:
    for name in recording.names(Kind.MISMATCH):
        for _, piece in recording.pieces(Kind.MISMATCH, name):
            largest = piece.tensor[(0,) * piece.tensor.ndim].item()
            what = f"after the update, the sampler's weight is stale by up to {largest:.3g}"
            yield Finding(name, what, largest, max_abs=largest)


def _cause(evidence: Evidence, after: Recording) -> str:
    trace = evidence.traces[SAMPLER]
    rollout, recording = trace.rollout(DECODE), trace.open(DECODE)
    first = Scoring(evidence, evidence.cell.sampler_cell, evidence.source, rollout, recording)
    if not first.agree(first.sampled, first.truth):
        return "the sampler was wrong before the update too"
    if after.names(Kind.MISMATCH):
        return "its weights are the new ones, so a cache has outlived the update, such as a prefix cache"
    return "it was right before the update, so a stale tensor or a prefix cache has outlived that"
