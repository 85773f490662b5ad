"""The `weights` check: each shard equals its part of the source, and is split as the layout says."""

from collections.abc import Iterator

from runners.declared.phases import EXPORTED, INITIAL, UNTRAINED
from runners.judge.assemble import Malformed, count_copies, require_coverage
from runners.judge.compare.split import SplitCheck, unexpected_names
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, conclude, contradiction
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.result import CheckResult, Status


def judge(evidence: Evidence) -> CheckResult:
    split = SplitCheck(evidence.traits, evidence.cell.layout, evidence.trace.shards_weights)
    findings = [*_weight_findings(evidence, evidence.ranks(INITIAL), "", split), *split.stages()]
    findings += _drawn_findings(evidence)
    if evidence.cell.backend.export and evidence.cell.model.adapter:
        if not evidence.cell.wants("step"):
            evidence.not_witnessed("`export`", "with an adapter only `step` judges it")
    elif evidence.cell.backend.export:
        findings += _weight_findings(evidence, evidence.ranks(EXPORTED), "in the export, ", None)
    result, report = conclude("weights", findings, first=True), evidence.trace.report
    doubts = report.doubts if report else ()
    if doubts and result.status is Status.PASS:
        return result.but(status=Status.UNJUDGED, reason=f"every tensor is right, but {doubts[0]}")
    return result


def _drawn_findings(evidence: Evidence) -> Iterator[Finding]:
    """Weights that a script drew itself are in no checkpoint, but all ranks must start from the same."""
    for name in evidence.trace.model.drawn if evidence.trace.model else ():
        if conflict := evidence.parameter(evidence.ranks(UNTRAINED), Kind.WEIGHT, name).conflict:
            what = "ranks {} and {} start from different values, as when each has its own seed"
            yield Finding(
                name, what.format(*conflict.ranks), conflict.difference, max_abs=conflict.difference
            )


def _weight_findings(
    evidence: Evidence, recording: Recording, prefix: str, split: SplitCheck | None
) -> Iterator[Finding]:
    source, reported = evidence.source, recording.names(Kind.MISMATCH)
    yield from unexpected_names(reported, source.tensors)
    # An export must be whole. A backend's class may leave the buffers out, and its outputs then judge them.
    omits_buffers = bool(split and source.buffers) and source.buffers.keys().isdisjoint(reported)
    if omits_buffers:
        evidence.not_witnessed(f"buffers such as {next(iter(source.buffers))}", "`weights` reports none")
    for name, shape in (source.shapes if omits_buffers else source.tensors).items():
        pieces = recording.pieces(Kind.MISMATCH, name)
        try:
            require_coverage(copies := count_copies(pieces, shape))
        except Malformed as problem:
            yield contradiction(name, str(problem)) if split else broken(name, f"{prefix}{problem}")
            continue
        for rank, piece in pieces:
            largest = piece.tensor[(0,) * len(shape)].item()
            what = f"{prefix}rank {rank} differs from the source by up to {largest:.3g}"
            yield Finding(name, what, largest, max_abs=largest)
        if split and name in source.shapes:
            yield from split.parameter(name, pieces, int(copies.max()))
