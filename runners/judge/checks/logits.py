"""The `logits` check: the logits match the truth's at every real position."""

from runners.judge.evidence import Evidence
from runners.judge.findings import conclude, failures
from runners.observe.pieces import Kind
from runners.phases import FORWARD
from runners.result import CheckResult


def judge(evidence: Evidence) -> CheckResult:
    comparer, pieces = evidence.comparer("logits"), evidence.ranks(FORWARD).pieces(Kind.LOGITS)
    findings = comparer.by_token(
        evidence.traits.anatomy.head, (FORWARD, Kind.LOGITS, ""), pieces, evidence.cell.layout.tp
    )
    return conclude("logits", findings + failures(evidence.routing_findings(FORWARD)), comparer.series)
