"""The `decode` check: what an engine generates through its cache has the truth's log-probabilities."""

from runners.declared.phases import DECODE, RESCORED
from runners.judge.evidence import Evidence
from runners.judge.findings import conclude
from runners.judge.generation.rollouts import Scoring, note_what_was_not_crossed
from runners.result import CheckResult


def judge(evidence: Evidence) -> CheckResult:
    rollout = evidence.trace.rollout(DECODE)
    note_what_was_not_crossed(evidence, rollout)
    evidence.release_comparison()
    cell = evidence.cell.but(checks=("decode",))
    scoring = Scoring(evidence, cell, evidence.source, rollout, evidence.ranks(DECODE))
    findings, comparer = scoring.compare("decode")
    mismatches = scoring.mismatches(evidence.ranks(RESCORED) if evidence.has(RESCORED) else None)
    return conclude("decode", findings, comparer.series).but(mismatches=mismatches)
