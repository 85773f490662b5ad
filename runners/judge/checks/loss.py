"""The `loss` check: the engine's own loss matches the truth's, token by token and for the batch."""

from runners.judge.evidence import Evidence
from runners.judge.findings import conclude, failures
from runners.observe.pieces import Kind
from runners.phases import FIRST_STEP
from runners.result import CheckResult


def judge(evidence: Evidence) -> CheckResult:
    comparer, recording = evidence.comparer("loss"), evidence.ranks(FIRST_STEP)
    key, head = (FIRST_STEP, Kind.TOKEN_LOSS, ""), evidence.traits.anatomy.head
    findings = comparer.by_token(
        head, key, recording.pieces(Kind.TOKEN_LOSS), evidence.cell.layout.tp, evidence.batch.labelled
    )
    findings += comparer.scalar(FIRST_STEP, Kind.LOSS, recording.pieces(Kind.LOSS))
    return conclude("loss", findings + failures(evidence.routing_findings(FIRST_STEP)))
