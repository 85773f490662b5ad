"""The `replicas` check: whatever several ranks hold is bit-equal on all of them."""

from runners.declared.phases import FIRST_STEP, FORWARD, TRAINED
from runners.judge.assemble import Malformed, assemble
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, conclude, failures
from runners.observe.pieces import Kind
from runners.result import CheckResult, Status

_REPLICATED = {
    (FORWARD, Kind.LAYER): "output",
    (FORWARD, Kind.LOGITS): "output",
    (FIRST_STEP, Kind.GRAD): "gradient",
    (TRAINED, Kind.WEIGHT): "updated weight",
    (TRAINED, Kind.MASTER): "updated master weight",
}


def judge(evidence: Evidence) -> CheckResult:
    findings, with_nan = [], []
    for (phase, kind), noun in _REPLICATED.items():
        recording = evidence.ranks(phase)
        for name in recording.names(kind):
            where, pieces = name or evidence.traits.anatomy.head, recording.pieces(kind, name)
            if len({rank for rank, _ in pieces}) < 2:
                continue
            width = max(piece.start[-1] + piece.tensor.shape[-1] for _, piece in pieces)
            try:
                assembly = assemble(
                    pieces, evidence.source.tensors.get(name, (evidence.forward_batch.num_tokens, width))
                )
            except Malformed as problem:
                findings.append(broken(where, f"its {noun}: {problem}"))
                continue
            if conflict := assembly.conflict:
                what = f"its {noun} differs between ranks {conflict.ranks[0]} and {conflict.ranks[1]}"
                findings.append(Finding(where, what, conflict.difference, max_abs=conflict.difference))
            elif assembly.values.isnan().any():
                with_nan.append((where, noun))
            elif assembly.copies.max() > 1:
                findings.append(Finding(where, "", 0.0, max_abs=0.0))
    if with_nan and not failures(findings):
        where, noun = with_nan[0]
        reason = f"its {noun} has a NaN, so it cannot show whether the ranks agree"
        return CheckResult(check="replicas", status=Status.ERROR, where=where, reason=reason)
    return conclude(
        "replicas", findings or [broken("", "nothing is replicated, though the layout says so")], first=True
    )
