"""The `loss` check: the engine's own loss matches the truth's, token by token and for the batch."""

from runners.declared.phases import FIRST_STEP
from runners.judge.evidence import Evidence
from runners.judge.findings import conclude, failures
from runners.judge.training.losses import compare_loss
from runners.judge.training.prediction_loss import compare_prediction_losses
from runners.observe.pieces import Kind
from runners.result import CheckResult


def judge(evidence: Evidence) -> CheckResult:
    comparer, recording = evidence.comparer("loss"), evidence.ranks(FIRST_STEP)
    key, head = (FIRST_STEP, Kind.TOKEN_LOSS, ""), evidence.traits.anatomy.head
    findings, pieces = compare_loss(evidence, comparer, 0), recording.pieces(Kind.TOKEN_LOSS)
    if pieces or not evidence.trace.chose_its_tokens:
        findings = (
            comparer.by_token(head, key, pieces, evidence.cell.layout.tp, evidence.batch.labelled) + findings
        )
    else:
        evidence.not_witnessed("each token's loss", "the script's fused loss gives only their sum")
    if not failures(findings):  # a fault before the prediction head would show in it too
        findings += compare_prediction_losses(evidence, comparer)
    return conclude("loss", findings + failures(evidence.routing_findings(FIRST_STEP)))
