"""An example check: greedy decoding would pick the truth's token, but for near ties.

To add it, copy this file into runners/judge/checks/, and this line into the table in
runners/declared/check_specs.py:

    CheckSpec("greedy", {FORWARD: {Kind.LOGITS}}),
"""

from runners.declared.phases import FORWARD, Kind
from runners.judge.assemble import Malformed, whole
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, conclude, failures
from runners.judge.reference.tensors import floor_key
from runners.result import CheckResult


def judge(evidence: Evidence) -> CheckResult:
    head, truth = evidence.traits.anatomy.head, evidence.reference.tensor(FORWARD, Kind.LOGITS)
    try:
        logits = whole(evidence.ranks(FORWARD).pieces(Kind.LOGITS), truth.shape, truth).values
    except Malformed as problem:
        return conclude("greedy", [broken(head, problem)])
    gaps = truth.amax(-1) - truth.gather(-1, logits.argmax(-1, keepdim=True))[:, 0]
    floor = evidence.reference.floors[floor_key(FORWARD, Kind.LOGITS)].max_abs
    what = f"at token {int(gaps.argmax())}, the pick scores {gaps.max():.3g} below the best"
    finding = Finding(head, what, gaps.max().item(), floor, evidence.cell.limits.regret, rule="regret")
    return conclude("greedy", [finding, *failures(evidence.routing_findings(FORWARD))])
