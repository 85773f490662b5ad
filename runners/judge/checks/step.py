"""The `step` check: the engine's optimizer gives the truth's updates, gradient norms and losses."""

from torch import Tensor

from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, conclude
from runners.judge.split import optimizer_is_split
from runners.observe.pieces import Kind
from runners.phases import TRAINED, step_phase
from runners.result import CheckResult


def judge(evidence: Evidence) -> CheckResult:
    comparer, trained = evidence.comparer("step"), evidence.ranks(TRAINED)
    findings: list[Finding] = []

    def read_update(name: str, truth: Tensor) -> Tensor:
        start = evidence.source.read(name).double()
        master = evidence.parameter(trained, Kind.MASTER, name, start + truth)
        rounded = master.values.to(evidence.source.dtype).double()
        drift = (evidence.parameter(trained, Kind.WEIGHT, name, rounded).values - rounded).abs().max().item()
        if not master.conflict and rounded.isfinite().all():
            findings.append(
                Finding(name, "the weight is not its master, cast to the dtype", drift, max_abs=drift)
            )
        if evidence.traits.parameters[name].layer is not None:
            findings.extend(optimizer_is_split(evidence.cell.layout, name, int(master.copies.max())))
        return master.values - start

    findings += comparer.parameters(TRAINED, Kind.UPDATE, read_update)
    for phase in map(step_phase, range(evidence.cell.num_steps)):
        for kind in (Kind.GRAD_NORM, Kind.LOSS):
            findings += comparer.scalar(phase, kind, evidence.ranks(phase).pieces(kind))
        findings += evidence.routing_findings(phase)
    return conclude("step", findings, comparer.series)
