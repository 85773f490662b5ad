"""The `logits` check: the logits match the truth's at every real position."""

import torch

from runners.declared.phases import FORWARD
from runners.judge.evidence import Evidence
from runners.judge.findings import conclude, failures
from runners.observe.pieces import Kind
from runners.result import CheckResult


def judge(evidence: Evidence) -> CheckResult:
    comparer, recording = evidence.comparer("logits"), evidence.ranks(FORWARD)
    kind, rows = Kind.LOGITS, None
    if recording.names(Kind.TOKEN_LOSS) and not recording.names(Kind.LOGITS):
        kind, rows = Kind.TOKEN_LOSS, evidence.forward_batch.labelled
        evidence.not_witnessed(
            "the logits of other tokens than the labels", "it gives only log-probabilities"
        )
    elif evidence.trace.chose_its_tokens and (pieces := recording.pieces(kind)):
        # A script may ask for the logits of some positions only.
        rows = torch.zeros(evidence.batch.num_tokens, dtype=torch.bool)
        rows[torch.cat([piece.tokens for _, piece in pieces])] = True
    head, max_copies = evidence.traits.anatomy.head, evidence.cell.layout.tp
    findings = comparer.by_token(head, (FORWARD, kind, ""), recording.pieces(kind), max_copies, rows)
    return conclude("logits", findings + failures(evidence.routing_findings(FORWARD)), comparer.series)
