"""The checks, but for `reload`."""

from collections.abc import Iterator

from torch import Tensor

from runners.jobs import EXPORTED, FORWARD, INITIAL, TRAINED, step_phase
from runners.judge.assemble import Malformed, assemble, count_copies, require_coverage
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, conclude, failures
from runners.judge.split import SplitCheck, optimizer_is_split, unexpected_names
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.result import CheckResult

_FIRST_STEP = step_phase(0)
_REPLICATED = {
    (FORWARD, Kind.LAYER): "output",
    (FORWARD, Kind.LOGITS): "output",
    (_FIRST_STEP, Kind.GRAD): "gradient",
    (TRAINED, Kind.WEIGHT): "updated weight",
    (TRAINED, Kind.MASTER): "updated master weight",
}


def check_weights(evidence: Evidence) -> CheckResult:
    split = SplitCheck(evidence.traits, evidence.cell.layout)
    findings = [*_weight_findings(evidence, evidence.ranks(INITIAL), "", split), *split.stages()]
    if evidence.cell.backend.export:
        findings += _weight_findings(evidence, evidence.ranks(EXPORTED), "in the export, ", None)
    return conclude("weights", findings, first=True)


def _weight_findings(
    evidence: Evidence, recording: Recording, prefix: str, split: SplitCheck | None
) -> Iterator[Finding]:
    yield from unexpected_names(recording.names(Kind.MISMATCH), evidence.source.shapes)
    for name, shape in evidence.source.shapes.items():
        pieces = recording.pieces(Kind.MISMATCH, name)
        try:
            require_coverage(copies := count_copies(pieces, shape))
        except Malformed as problem:
            yield broken(name, f"{prefix}{problem}")
            continue
        for rank, piece in pieces:
            largest = piece.tensor[(0,) * len(shape)].item()
            yield Finding(
                name,
                f"{prefix}rank {rank} differs from the source by up to {largest:.3g}",
                largest,
                max_abs=largest,
            )
        if split:
            yield from split.parameter(name, shape, pieces, int(copies.max()))


def check_layers(evidence: Evidence) -> CheckResult:
    comparer, recording, layout = evidence.comparer("layers"), evidence.ranks(FORWARD), evidence.cell.layout
    names, tapped = evidence.traits.anatomy, evidence.traits.tapped_modules
    routing = evidence.routing_findings(FORWARD)
    findings: list[Finding] = []
    for name in evidence.reference.truth[FORWARD].names(Kind.LAYER):  # in the order of the forward pass
        if name.endswith(names.mlp):
            findings += [finding for finding in routing if finding.where.startswith(f"{name}.")]
        max_copies = 1 if layout.sp and name in tapped else layout.tp
        findings += comparer.by_token(
            name, (FORWARD, Kind.LAYER, name), recording.pieces(Kind.LAYER, name), max_copies
        )
    return conclude("layers", [*findings, *routing], comparer.series, first=True)


def check_logits(evidence: Evidence) -> CheckResult:
    comparer, pieces = evidence.comparer("logits"), evidence.ranks(FORWARD).pieces(Kind.LOGITS)
    findings = comparer.by_token(
        evidence.traits.anatomy.head, (FORWARD, Kind.LOGITS, ""), pieces, evidence.cell.layout.tp
    )
    return conclude("logits", findings + failures(evidence.routing_findings(FORWARD)), comparer.series)


def check_loss(evidence: Evidence) -> CheckResult:
    comparer, recording = evidence.comparer("loss"), evidence.ranks(_FIRST_STEP)
    key, head = (_FIRST_STEP, Kind.TOKEN_LOSS, ""), evidence.traits.anatomy.head
    findings = comparer.by_token(
        head, key, recording.pieces(Kind.TOKEN_LOSS), evidence.cell.layout.tp, evidence.batch.labelled
    )
    findings += comparer.scalar(_FIRST_STEP, Kind.LOSS, recording.pieces(Kind.LOSS))
    return conclude("loss", findings + failures(evidence.routing_findings(_FIRST_STEP)))


def check_grads(evidence: Evidence) -> CheckResult:
    comparer, recording = evidence.comparer("grads"), evidence.ranks(_FIRST_STEP)
    findings = comparer.parameters(
        _FIRST_STEP,
        Kind.GRAD,
        lambda name, truth: evidence.parameter(recording, Kind.GRAD, name, truth).values,
    )
    findings += unexpected_names(recording.names(Kind.GRAD), evidence.source.shapes)
    return conclude("grads", findings + failures(evidence.routing_findings(_FIRST_STEP)), comparer.series)


def check_replicas(evidence: Evidence) -> CheckResult:
    findings = []
    for (phase, kind), noun in _REPLICATED.items():
        recording = evidence.ranks(phase)
        for name in recording.names(kind):
            where, pieces = name or evidence.traits.anatomy.head, recording.pieces(kind, name)
            if len({rank for rank, _ in pieces}) < 2:
                continue
            width = max(piece.start[-1] + piece.tensor.shape[-1] for _, piece in pieces)
            try:
                assembly = assemble(
                    pieces, evidence.source.shapes.get(name, (evidence.batch.num_tokens, width))
                )
            except Malformed as problem:
                findings.append(broken(where, f"its {noun}: {problem}"))
                continue
            if conflict := assembly.conflict:
                what = f"its {noun} differs between ranks {conflict.ranks[0]} and {conflict.ranks[1]}"
                findings.append(Finding(where, what, conflict.difference, max_abs=conflict.difference))
            elif assembly.copies.max() > 1:
                findings.append(Finding(where, "", 0.0, max_abs=0.0))
    return conclude(
        "replicas", findings or [broken("", "nothing is replicated, though the layout says so")], first=True
    )


def check_step(evidence: Evidence) -> CheckResult:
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
        if evidence.traits.anatomy.layer_of(name) is not None:
            findings.extend(optimizer_is_split(evidence.cell.layout, name, int(master.copies.max())))
        return master.values - start

    findings += comparer.parameters(TRAINED, Kind.UPDATE, read_update)
    for phase in map(step_phase, range(evidence.cell.num_steps)):
        for kind in (Kind.GRAD_NORM, Kind.LOSS):
            findings += comparer.scalar(phase, kind, evidence.ranks(phase).pieces(kind))
        findings += evidence.routing_findings(phase)
    return conclude("step", findings, comparer.series)
