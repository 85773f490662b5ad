"""The `identical` check: each recorded tensor has the bits that it has in the cell's twin."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from runners.declared import phases
from runners.declared.check_specs import IDENTICAL
from runners.declared.runs import MAIN, RELOAD, RESCORE, SAMPLER, of_twin
from runners.generation import Rollout
from runners.judge.assemble import Malformed, RankPieces, assemble
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, conclude
from runners.observe.pieces import Kind, Piece
from runners.observe.recording import Recording
from runners.result import Cause, CheckResult, Status
from runners.trace.reader import Trace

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
_WHEN = {RELOAD: "after the reload, ", SAMPLER: "in the sampler, ", RESCORE: "on the sampled tokens, "}
_BEFORE_TRAINING = {phases.INITIAL, phases.EXPORTED, phases.UNTRAINED, phases.FORWARD}


def judge(evidence: Evidence) -> CheckResult:
    if gap := _unrecorded(evidence):
        return CheckResult(check=IDENTICAL, status=Status.ERROR, reason=gap)
    comparison = _Search(evidence)
    findings = []
    for finding in comparison.findings():
        findings.append(finding)
        if finding.error != 0:
            return conclude(IDENTICAL, findings, first=True)
    if comparison.with_nan:
        reason = "it has a NaN on both sides, so it cannot show whether they agree"
        return CheckResult(check=IDENTICAL, status=Status.ERROR, where=comparison.with_nan[0], reason=reason)
    return conclude(IDENTICAL, findings)


def _unrecorded(evidence: Evidence) -> str | None:
    """A script may end early and without an error."""
    asked = evidence.cell.twin  # the cell itself has only the checks that are still to be judged
    assert asked
    needed = [*map(phases.step_phase, range(asked.num_steps)), *asked.recorded.keys() & {phases.TRAINED}]
    for cell, run in ((evidence.cell, MAIN), (asked, of_twin(MAIN))):
        if obstacle := evidence.traces[run].obstacle:
            return f"{cell.backend.name} was stopped at {obstacle}, so it cannot be compared"
        for phase in needed:
            if not evidence.traces[run].has(phase):
                return f"{cell.backend.name} ended before the phase {phase}, so that cannot be compared"
    return None


class _Search:
    """Goes through both sides' traces in the order in which their tensors were computed."""

    def __init__(self, evidence: Evidence) -> None:
        assert evidence.cell.twin
        self.evidence = evidence
        self.other = evidence.cell.twin.backend.name
        self.with_nan: list[str] = []
        self._unwitnessed: set[str] = set()

    def _note(self, what: str, why: str) -> None:
        if what not in self._unwitnessed:
            self._unwitnessed.add(what)
            self.evidence.not_witnessed(f"identity with {self.other} in {what}", why)

    def findings(self) -> Iterator[Finding]:
        for run, ours, theirs in self._runs_of_both():
            for phase in phases.in_order(self.evidence.cell.steps):
                recordings = [trace.open(phase) for trace in (ours, theirs) if trace.has(phase)]
                when = f"{_WHEN.get(run, '')}in the phase {phase}"
                if len(recordings) == 2:
                    if ours.has_rollout(phase) and theirs.has_rollout(phase):
                        yield from self._rollouts(when, ours.rollout(phase), theirs.rollout(phase))
                    yield from self._phase(when, run == MAIN and phase in _BEFORE_TRAINING, *recordings)
                elif recordings and any(map(recordings[0].names, _NOUNS)):
                    self._note(f"the phase {phase}", "only one of the two has it")

    def _runs_of_both(self) -> list[tuple[str, Trace, Trace]]:
        traces, pairs = self.evidence.traces, []
        for run in (MAIN, *_WHEN):
            ours, theirs = traces.get(run), traces.get(of_twin(run))
            if ours and theirs and ours.first.reload == theirs.first.reload:
                pairs.append((run, ours, theirs))
            elif ours and run == RELOAD:
                self._note("what follows the reload", "the two reload in different ways")
            elif ours or (theirs and run != RELOAD):
                self._note(f"the run {run}", "only one of the two has it")
        return pairs

    def _rollouts(self, when: str, ours: Rollout, theirs: Rollout) -> Iterator[Finding]:
        pairs = zip(ours.generations, theirs.generations, strict=True)
        for number, (one, other) in enumerate(pairs):
            steps = [list(zip(side.tokens, side.log_probs, strict=False)) for side in (one, other)]
            if steps[0] != steps[1]:
                first = next((i for i, (a, b) in enumerate(zip(*steps, strict=False)) if a != b), "last")
                what = f"{when}, the token or its log-probability differs from {self.other}'s"
                yield broken(f"prompt {number}, new token {first}", what)
            yield Finding("", "", 0.0, max_abs=0.0)

    def _phase(self, when: str, is_untrained: bool, ours: Recording, theirs: Recording) -> Iterator[Finding]:
        for kind, noun in _NOUNS.items():
            cause = Cause.FORWARD_DIFFERS if is_untrained or kind in (Kind.LAYER, Kind.LOGITS) else None
            for name in self._in_order(kind, [*ours.names(kind), *theirs.names(kind)]):
                where = name or (self.evidence.traits.anatomy.head if kind is Kind.LOGITS else noun)
                one, other = ours.pieces(kind, name), theirs.pieces(kind, name)
                if one and other:
                    subject = f"{when}, its {noun}" if name else f"{when}, it"
                    yield replace(self._tensor(where, subject, one, other), cause=cause)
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
            if one.isnan().any():
                self.with_nan.append(where)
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
