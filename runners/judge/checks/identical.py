"""The `identical` check: each recorded tensor has the bits that it has in the cell's twin."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from runners.declared import phases
from runners.declared.check_specs import IDENTICAL
from runners.generation import Rollout, rollout_file
from runners.jobs.specs import JudgeJob
from runners.judge.assemble import Malformed, RankPieces, assemble
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, conclude
from runners.observe.pieces import Kind, Piece
from runners.observe.recording import Recording
from runners.result import CheckResult, Status

# In the order in which a pass computes them.
_NOUNS = {
    Kind.MISMATCH: "distance from the checkpoint",
    Kind.LAYER: "output",
    Kind.ROUTING: "choice of experts",
    Kind.LOGITS: "logits",
    Kind.TOKEN_LOSS: "token losses",
    Kind.LOSS: "loss",
    Kind.GRAD: "gradient",
    Kind.GRAD_NORM: "gradient norm",
    Kind.MASTER: "master weight",
    Kind.WEIGHT: "weight",
}
# A backend need not report these, so one that lacks them may still be identical in all the rest.
_OPTIONAL = {Kind.LAYER, Kind.ROUTING, Kind.TOKEN_LOSS, Kind.GRAD_NORM}


def judge(evidence: Evidence) -> CheckResult:
    if gap := _unrecorded(evidence.job):
        return CheckResult(check=IDENTICAL, status=Status.ERROR, reason=gap)
    comparison = _Comparison(evidence)
    findings = []
    for finding in comparison.findings():
        findings.append(finding)
        if finding.error != 0:
            return conclude(IDENTICAL, findings, first=True)
    if comparison.with_nan:
        reason = "it has a NaN on both sides, so it cannot show whether they agree"
        return CheckResult(check=IDENTICAL, status=Status.ERROR, where=comparison.with_nan[0], reason=reason)
    return conclude(IDENTICAL, findings)


def _unrecorded(job: JudgeJob) -> str | None:
    """A script may end early and without an error."""
    assert job.cell.twin and job.twin
    asked = job.cell.twin  # the cell itself has only the checks that are still to be judged
    needed = [*map(phases.step_phase, range(asked.num_steps)), *asked.recorded.keys() & {phases.TRAINED}]
    for cell, folder in ((job.cell, job.ranks), (asked, job.twin.ranks)):
        for phase in (phase for phase in needed if not phases.phase_file(folder, phase, 0).exists()):
            return f"{cell.backend.name} ended before the phase {phase}, so that cannot be compared"
    return None


def _jobs(job: JudgeJob) -> Iterator[tuple[str, Path, Path, int]]:
    """Each set of ranks that both cells ran: when, the two folders, and the number of ranks."""
    assert job.twin
    yield "", job.ranks, job.twin.ranks, job.cell.layout.num_ranks
    if job.reload and job.reload == job.twin.reload:
        yield "after the reload, ", job.reloaded, job.twin.reloaded, job.reload.layout.num_ranks
    if job.sync:
        yield "in the sampler, ", job.sync.sampler, job.twin.sync.sampler, 1
        yield "on the sampled tokens, ", job.sync.rescored, job.twin.sync.rescored, job.cell.layout.num_ranks


class _Comparison:
    def __init__(self, evidence: Evidence) -> None:
        assert evidence.cell.twin and evidence.job.twin
        self.evidence, self.other = evidence, evidence.cell.twin.backend.name
        self.with_nan: list[str] = []
        self._unwitnessed: set[str] = set()
        if evidence.job.reload and evidence.job.reload != evidence.job.twin.reload:
            self._note("what follows the reload", "the two reload in different ways")

    def _note(self, what: str, why: str) -> None:
        if what not in self._unwitnessed:
            self._unwitnessed.add(what)
            self.evidence.not_witnessed(f"identity with {self.other} in {what}", why)

    def findings(self) -> Iterator[Finding]:
        for job, ours, theirs, num_ranks in _jobs(self.evidence.job):
            for phase in phases.in_order(self.evidence.cell.steps):
                recordings = [
                    Recording.open(folder, phase, num_ranks)
                    for folder in (ours, theirs)
                    if phases.phase_file(folder, phase, 0).exists()
                ]
                when = f"{job}in the phase {phase}"
                if len(recordings) == 2:
                    yield from self._rollouts(when, rollout_file(ours, phase), rollout_file(theirs, phase))
                    yield from self._phase(when, *recordings)
                elif recordings and any(map(recordings[0].names, _NOUNS)):
                    self._note(f"the phase {phase}", "only one of the two has it")

    def _rollouts(self, when: str, ours: Path, theirs: Path) -> Iterator[Finding]:
        if not (ours.exists() and theirs.exists()):
            return
        pairs = zip(Rollout.read(ours).generations, Rollout.read(theirs).generations, strict=True)
        for number, (one, other) in enumerate(pairs):
            steps = [list(zip(each.tokens, each.log_probs, strict=False)) for each in (one, other)]
            if steps[0] != steps[1]:
                first = next((i for i, (a, b) in enumerate(zip(*steps, strict=False)) if a != b), "last")
                what = f"{when}, the token or its log-probability differs from {self.other}'s"
                yield broken(f"prompt {number}, new token {first}", what)
            yield Finding("", "", 0.0, max_abs=0.0)

    def _phase(self, when: str, ours: Recording, theirs: Recording) -> Iterator[Finding]:
        for kind, noun in _NOUNS.items():
            for name in self._in_order(kind, [*ours.names(kind), *theirs.names(kind)]):
                where = name or (self.evidence.traits.anatomy.head if kind is Kind.LOGITS else noun)
                one, other = ours.pieces(kind, name), theirs.pieces(kind, name)
                if one and other:
                    yield self._tensor(where, f"{when}, its {noun}" if name else f"{when}, it", one, other)
                elif kind in _OPTIONAL or name in self.evidence.source.buffers:
                    self._note(f"every {noun}", "only one of the two reports some")
                else:
                    lacking = self.other if one else self.evidence.cell.backend.name
                    yield broken(where, f"{when}, {lacking} reports no {noun}")

    def _in_order(self, kind: Kind, names: list[str]) -> list[str]:
        """Outputs in the order of the forward pass, and gradients in that of the backward pass."""
        truth, known = self.evidence.shared.truth, list(self.evidence.source.tensors)
        if kind is Kind.LAYER and phases.FORWARD in truth:
            known = truth[phases.FORWARD].names(Kind.LAYER)
        places = {name: place for place, name in enumerate(reversed(known) if kind is Kind.GRAD else known)}
        return sorted(dict.fromkeys(names), key=lambda name: places.get(name, len(places)))

    def _tensor(self, where: str, subject: str, ours: RankPieces, theirs: RankPieces) -> Finding:
        try:
            one, other = _comparable(ours, theirs)
        except Malformed as problem:
            return broken(where, f"{subject} cannot be held against {self.other}'s: {problem}")
        differs = one.view(torch.int64) != other.view(torch.int64)
        if not differs.any():
            self.with_nan += [where] * bool(one.isnan().any())
            return Finding(where, "", 0.0, max_abs=0.0)
        distances = (one - other)[differs].abs()
        largest, count = distances.max().item(), f"{int(differs.sum()):,} of {differs.numel():,} elements"
        size = "only in the sign of 0" if largest == 0 else f"by up to {largest:.3g}"
        what = f"{subject} differs from {self.other}'s in {count}, {size}"
        mean = distances.sum().item() / differs.numel()
        return Finding(
            where, what, largest or torch.finfo(torch.float64).tiny, max_abs=largest, mean_abs=mean
        )


def _comparable(ours: RankPieces, theirs: RankPieces) -> tuple[Tensor, Tensor]:
    """Both in fp64. Pieces that lie alike are compared rank by rank, so that every copy counts."""
    if len(ours) == len(theirs) and all(map(_lie_alike, ours, theirs)):
        one, other = (torch.cat([_held(piece) for _, piece in pieces]) for pieces in (ours, theirs))
        return one, other
    shapes = {tuple(map(max, zip(*(piece.end for _, piece in side), strict=True))) for side in (ours, theirs)}
    if len(shapes) > 1:
        raise Malformed("their shapes are {} and {}".format(*shapes))
    (shape,) = shapes
    first, second = assemble(ours, shape), assemble(theirs, shape)
    if conflict := first.conflict or second.conflict:
        raise Malformed("ranks {} and {} hold different copies".format(*conflict.ranks))
    if not first.copies.bool().equal(second.copies.bool()):
        raise Malformed("they report different parts of it")
    return first.values, second.values


def _lie_alike(one: tuple[int, Piece], other: tuple[int, Piece]) -> bool:
    def place(rank: int, piece: Piece) -> tuple[object, ...]:
        return rank, piece.start, piece.tensor.shape, piece.held is None, piece.tokens is None

    masks = (one[1].held, other[1].held), (one[1].tokens, other[1].tokens)
    return place(*one) == place(*other) and all(a is None or a.equal(b) for a, b in masks)


def _held(piece: Piece) -> Tensor:
    return (piece.tensor if piece.held is None else piece.tensor[piece.held]).double().flatten()
