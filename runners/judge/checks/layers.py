"""The `layers` check: each module's output matches the truth's, and the first that does not is named."""

from runners.declared.phases import FIRST_STEP, FORWARD
from runners.judge.compare.fp8_layers import fp8_layer_findings
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, conclude
from runners.observe.pieces import Kind
from runners.result import CheckResult


def judge(evidence: Evidence) -> CheckResult:
    comparer, recording, layout = evidence.comparer("layers"), evidence.ranks(FORWARD), evidence.cell.layout
    tapped, vision = evidence.traits.tapped_modules, evidence.traits.vision
    routing = evidence.routing_findings(FORWARD)
    works = [*evidence.trace.product_counts(FORWARD), *evidence.trace.product_counts(FIRST_STEP)]
    inner = [*fp8_layer_findings(evidence.cell, works), *routing]
    findings: list[Finding] = []
    for name in evidence.reference.truth[FORWARD].names(Kind.LAYER):  # in the order of the forward pass
        findings += [finding for finding in inner if finding.where.startswith(f"{name}.")]
        # A script's own plan decides which of its modules sp splits.
        is_split = layout.sp and name in tapped and not evidence.cell.model.is_own
        max_copies = 1 if is_split else layout.tp
        rows = (
            evidence.forward_batch.where(vision.token) if vision and name in vision.tapped_modules else None
        )
        findings += comparer.by_token(
            name, (FORWARD, Kind.LAYER, name), recording.pieces(Kind.LAYER, name), max_copies, rows
        )
    return conclude("layers", [*findings, *inner], comparer.series, first=True)
