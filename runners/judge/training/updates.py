"""The update that each step is due, by our own rule or by the script's class, and why one may differ."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from runners.declared.phases import FIRST_STEP, step_phase
from runners.judge.assemble import Malformed, whole
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, explained, failures
from runners.judge.reference.optimizer import Prediction, Replay
from runners.judge.reference.optimizer_class import ClassReplay
from runners.judge.training.steps import StandIn, Step, misfit
from runners.observe import spill
from runners.observe.pieces import Kind, Piece, box
from runners.recipe import CannotFollow
from runners.trace.update_record import OtherOptimizer, state_name

Cut = Callable[[str, Tensor], Tensor]
_FAR_OFF, _LEAST_RATIO = 0.1, 3.0  # an update's relative error, and that over its floor
_EXPLAINED = 0.3  # the share of an update's error that a cause may leave


class Updates:
    """Follows the steps one after another. With `cut`, the optimizer sees only that part of each tensor."""

    def __init__(
        self, evidence: Evidence, cut: Cut = lambda _, tensor: tensor, is_fresh: bool = False
    ) -> None:
        self._evidence, self._cut = evidence, cut
        self.replay = Replay(evidence.cell)
        self.obstacle: str | None = None
        self.loaded: dict[str, dict[str, Tensor]] = {}
        self._classes: dict[tuple[str, frozenset[str]], ClassReplay] = {}
        if evidence.trace.chose_its_tokens and not is_fresh:
            self._load()

    def _load(self) -> None:
        recording, first = self._evidence.ranks(FIRST_STEP), self._evidence.steps[0]
        self.loaded = {name: {} for group in first.groups for name in group.names}
        for recorded in recording.names(Kind.STATE):
            name, _, key = recorded.partition(state_name("", ""))
            try:
                values = whole(
                    recording.pieces(Kind.STATE, recorded), self._evidence.source.tensors[name]
                ).values
            except Malformed as problem:
                self.obstacle = f"the state that the optimizer has loaded for {name}: {problem}"
                return
            self.loaded[name][key] = spill.keep(self._cut(name, values), torch.float32)
        counts = {name: count for rank in first.ranks for name, count in rank.loaded_steps.items()}
        for name, state in self.loaded.items():
            self.replay.load(name, state, counts.get(name, 0))

    def predictions(self, step: Step, stand_in: StandIn | None = None) -> Iterator[tuple[str, Prediction]]:
        self.obstacle = self.obstacle or step.traced.obstacle
        if self.obstacle:
            return
        yield from step.predictions(self.replay, stand_in, self._cut)
        for other in step.other_optimizers:
            try:
                yield from self._by_class(step, other).items()
            except CannotFollow as what:
                self.obstacle = str(what)

    def _by_class(self, step: Step, other: OtherOptimizer) -> dict[str, Prediction]:
        if next(step.missing_masters(""), None):
            raise CannotFollow(f"{other.class_name} on 16-bit weights, whose small updates it may round away")
        # A script that makes its optimizer anew in each step has lost the state of this one.
        key = other.class_name, frozenset(other.names)
        replay = self._classes.setdefault(key, ClassReplay(self._evidence.job.device, self.loaded))
        held = [name for name in other.names if name in step.gradients]
        weights = {name: self._cut(name, step.weight(name)) for name in other.names}
        gradients = {name: self._cut(name, step.received(name)) for name in held}
        predictions = replay.predict(other, weights, gradients)
        for name in held:
            has_moved = name in step.after and not step.after[name].equal(step.before[name])
            if has_moved and not predictions[name].update.any() and len(step.traced.ranks) > 1:
                raise CannotFollow(f"{other.class_name}, which on one rank leaves {name} to the others")
        return {name: predictions[name] for name in other.names if name in step.before}


def fresh_updates(step: Step) -> dict[str, Tensor]:
    """What the optimizers would make of this step if they had no state."""
    return {name: own.update for name, own in Updates(step.evidence, is_fresh=True).predictions(step)}


def with_update_cause(findings: list[Finding], step: Step, number: int) -> list[Finding]:
    """Adds the cause to each wrong update.

    Iterations in bf16 have so high a floor that a fault can lie within fp32's limit. So an update that is far
    off fails too, if a known mistake accounts for it.
    """
    far_off = [
        finding
        for finding in findings
        if finding.rule == "parameter" and finding.error > _FAR_OFF and (finding.ratio or 0) > _LEAST_RATIO
    ]
    cause = _cause(step, number, {finding.where for finding in (*failures(findings), *far_off)})
    if cause and not failures(findings):
        findings = [
            replace(finding, limit=_LEAST_RATIO) if finding in far_off else finding for finding in findings
        ]
    return explained(findings, cause)


def _cause(step: Step, number: int, wrong: Iterable[str]) -> str | None:
    """Why the updates of these parameters are wrong, if a known mistake explains it."""
    errors = {name: step.misfits[name] for name in wrong if name in step.misfits}
    if not errors:
        return None
    if number and _explains(step, fresh_updates(step), errors):
        return "the optimizer has lost its state: this is the update of a new one"
    shards = _first_shards(step)
    if shards.keys().isdisjoint(errors):
        return None

    def cut(name: str, tensor: Tensor) -> Tensor:
        return tensor[shards[name]] if name in shards else tensor

    on_shards, expected = Updates(step.evidence, cut), {}
    for earlier in _steps_up_to(step.evidence, number):
        expected = {name: own.update for name, own in on_shards.predictions(earlier) if name in shards}
    if _explains(step, expected, errors, cut):
        names = {other.class_name for other in step.other_optimizers if errors.keys() & other.names}
        return f"{min(names, default='Muon')} runs on each shard alone, and not on the whole tensor"
    return None


def _explains(
    step: Step,
    expected: Mapping[str, Tensor],
    errors: Mapping[str, float],
    cut: Cut = lambda _, tensor: tensor,
) -> bool:
    """Apart from a factor, since a script may take its gain from the whole shape or from its shard's."""
    left = [
        misfit(cut(name, step.after[name].double() - step.before[name]), expected[name]) / error
        for name, error in errors.items()
        if name in expected and name in step.after and error
    ]
    return bool(left) and statistics.median(left) < _EXPLAINED


def _first_shards(step: Step) -> dict[str, tuple[slice | Tensor, ...]]:
    """Where the first rank's part of each sharded master lies."""
    shards = {}
    for name, master in step.before.items():
        pieces = step.recording.pieces(Kind.MASTER, name)
        own = [piece for rank, piece in pieces if rank == pieces[0][0]]
        if own and sum(piece.tensor.numel() for piece in own) < master.numel():
            shards[name] = _joined_index(own)
    return shards


def _joined_index(pieces: list[Piece]) -> tuple[slice | Tensor, ...]:
    """Megatron gives its queries as a piece for each KV head. Of pieces with gaps, the first is taken."""
    start = [min(starts) for starts in zip(*(piece.start for piece in pieces), strict=True)]
    ends = [max(ends) for ends in zip(*(piece.end for piece in pieces), strict=True)]
    shape = [end - first for first, end in zip(start, ends, strict=True)]
    is_filled = math.prod(shape) == sum(piece.tensor.numel() for piece in pieces)
    return box(start, shape) if is_filled else pieces[0].index


def _steps_up_to(evidence: Evidence, last: int) -> Iterator[Step]:
    masters: Mapping[str, Tensor] = evidence.initial_masters()
    for number in range(last + 1):
        step = Step(evidence, evidence.trace, step_phase(number), masters)
        yield step
        masters = {**masters, **step.after}
