"""Judges optimizer steps, each from the weights that the cell itself had before it.

So the rounding of one step does not count against the next, and all steps have the same limits.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from runners.judge.assemble import Malformed, RankPieces, whole
from runners.judge.compare.activations import Comparer
from runners.judge.compare.parameters import ParameterComparer
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, failures
from runners.judge.floors.distances import parameter_errors
from runners.judge.floors.parameter_floors import ParameterFloor, ParameterFloors
from runners.judge.reference.optimizer import Prediction, Replay, clip_factor, total_norm, update_floor
from runners.judge.training.decay import Decay, with_decay_findings
from runners.observe import spill
from runners.observe.pieces import Kind
from runners.recipe import NO_CLIP, Recipe
from runners.trace.reader import Trace
from runners.trace.update_record import OtherOptimizer

_FEW_ELEMENTS = 16
# fp32's limit times the floor of iterations in bf16 would pass a wrong gain. Little of their error is one.
_ALONG_UPDATE = 0.25
_NO_MASTER = "the optimizer keeps no fp32 master, so it rounds small updates away"
CLIP_TOLERANCE = 0.02  # a clip in bf16 rounds its norm, its factor and each product
LOCAL_NORM = "as when each rank takes the local norm, of its own part of the gradient"


class Step:
    """One optimizer step of a trace, with its tensors put together."""

    def __init__(self, evidence: Evidence, trace: Trace, phase: str, before: Mapping[str, Tensor]) -> None:
        self.evidence = evidence
        self.traced = trace.step(phase)
        self.recording = evidence.ranks(phase) if trace is evidence.trace else trace.open(phase)
        self.before = before  # the master weights
        self.rate = self.traced.rate
        self.is_clipped_by_hand = any(rank.is_clipped_by_hand for rank in self.traced.ranks)
        self.clip = NO_CLIP if self.is_clipped_by_hand else self.traced.first.clip
        self.recipes = self.traced.recipes
        self.decays: list[Decay] = []  # filled in as the updates are compared
        self.clip_reaches: list[float] = []  # each unusual clip's norm over its threshold, likewise
        self.misfits: dict[str, float] = {}  # of each update of a script, likewise

    @property
    def reports_gradients(self) -> bool:
        return bool(self.recording.names(Kind.GRAD))

    @cached_property
    def gradients(self) -> dict[str, Tensor]:
        return self._read(Kind.GRAD)

    @cached_property
    def after(self) -> dict[str, Tensor]:
        return self._read(Kind.MASTER)

    def _read(self, kind: Kind) -> dict[str, Tensor]:
        """Leaves out a tensor that does not assemble. Its comparison reports why."""
        tensors = {}
        for name in self.before:
            with suppress(Malformed):
                tensors[name] = self.evidence.in_fp32(self.recording, kind, name)
        return tensors

    @cached_property
    def reported_norm(self) -> float | None:
        norms = [piece.tensor.item() for _, piece in self.recording.pieces(Kind.GRAD_NORM)]
        return max(norms) if norms else None

    @cached_property
    def clip_factor(self) -> float:
        return clip_factor(self.clip, self.reported_norm or total_norm(self.gradients))

    def received_pieces(self, name: str) -> RankPieces:
        """The gradient after a script's clip. A rank that did not clip it has recorded it only once."""
        clipped = self.recording.pieces(Kind.CLIPPED, name)
        ranks = {rank for rank, _ in clipped}
        others = [
            (rank, piece) for rank, piece in self.recording.pieces(Kind.GRAD, name) if rank not in ranks
        ]
        return sorted([*clipped, *others], key=lambda pair: pair[0])

    def received(self, name: str, due: Tensor | None = None) -> Tensor:
        """The gradient that the optimizer got. Where ranks differ, the values farthest from `due` count."""
        gradient = self.gradients[name]
        if not self.recording.pieces(Kind.CLIPPED, name):
            return spill.elementwise(lambda rows: rows * self.clip_factor, gradient)
        return spill.keep(whole(self.received_pieces(name), gradient.shape, due).values, torch.float32)

    def weight(self, name: str) -> Tensor:
        """Before the step. An optimizer may also hold a frozen one."""
        return self.before[name] if name in self.before else self.evidence.source.read(name).float()

    @property
    def other_optimizers(self) -> list[OtherOptimizer]:
        """Each stage of a pipeline has its own. Of the ranks that share one, the first's counts."""
        ranks = reversed(self.traced.ranks)
        return list({other.names: other for rank in ranks for other in rank.other_optimizers}.values())

    def predictions(
        self,
        replay: Replay,
        stand_in: "StandIn | None" = None,
        cut: Callable[[str, Tensor], Tensor] = lambda _, tensor: tensor,
    ) -> Iterator[tuple[str, Prediction]]:
        """Advance the replay by this step. `stand_in` serves a backend that reports no gradients."""
        gradients = stand_in.truth if stand_in else self.gradients
        usual_factor = clip_factor(self.clip, self.reported_norm or total_norm(gradients))
        stacked: dict[str, Prediction] = {}  # those that were made along with an earlier parameter's
        for name, gradient in gradients.items():
            if not (recipe := self.recipe(name)):
                continue
            if len(stack := recipe.stack_of(name)) > 1 and gradients.keys() >= set(stack):
                if name not in stacked:
                    before = {part: cut(part, self.before[part]) for part in stack}
                    own = {part: cut(part, gradients[part]) for part in stack}
                    stacked |= replay.predict_stacked(before, own, usual_factor, recipe)
                yield name, stacked.pop(name)
                continue
            noisy, factor = stand_in.floor[name].cpu() if stand_in else None, usual_factor
            if self.recording.pieces(Kind.CLIPPED, name):
                gradient, factor = self.received(name), 1.0
            yield (
                name,
                replay.predict(
                    name, cut(name, self.before[name]), cut(name, gradient), factor, recipe, noisy
                ),
            )

    def recipe(self, name: str) -> Recipe | None:
        """With this step's rate as its `lr`. None unless an optimizer that the truth follows holds it."""
        if self.recipes is None:
            return self.evidence.cell.recipe.of(name).but(lr=self.rate)
        return self.recipes.get(name)

    def update(self, name: str, expected: Tensor) -> Tensor:
        before = self.before[name]
        after = self.evidence.agreed(self.recording, Kind.MASTER, name)
        if after is None:
            wanted = spill.elementwise(torch.add, before, expected)
            after = self.evidence.parameter(self.recording, Kind.MASTER, name, wanted).values
        return spill.difference(after, before)

    def left_out(self) -> Iterator[Finding]:
        what = "no optimizer holds the parameter; if it is not meant to train, list it in `frozen`"
        if self.recipes is not None:
            yield from (broken(name, what) for name in self.before if name not in self.recipes)

    def missing_masters(self, phase: str) -> Iterator[Finding]:
        """For ranks that record each master in the dtype that the optimizer holds it in."""
        for name in self.before:
            if any(piece.tensor.itemsize < 4 for _, piece in self.recording.pieces(Kind.MASTER, name)):
                yield broken(name, f"its update of {phase}: {_NO_MASTER}")


@dataclass(frozen=True)
class StandIn:
    """The reference's gradients, in place of a backend's own."""

    truth: Mapping[str, Tensor]
    floor: Mapping[str, Tensor]
    floors: ParameterFloors

    @classmethod
    def of(cls, comparer: Comparer, phase: str) -> "StandIn":
        reference = comparer.reference
        floors = ParameterFloors(comparer.parameters, reference.gradient_floors(phase), comparer.least_floor)
        return cls(reference.gradients(phase), reference.rounded_gradients, floors)


def compare_updates(
    comparer: Comparer,
    step: Step,
    predictions: Iterator[tuple[str, Prediction]],
    noun: str,
    stand_in: StandIn | None = None,
) -> list[Finding]:
    cell, updates = step.evidence.cell, ParameterComparer(comparer, noun)
    for name, prediction in predictions:
        recipe = step.recipe(name) or cell.recipe
        expected, size = prediction.update, prediction.size(step.before[name])
        floor = ParameterFloor(update_floor(recipe, step.before[name], prediction, comparer.least_floor))
        if recipe.matrices and recipe.muon and recipe.muon.iterates_in_bf16 and cell.dtype.num_bytes == 4:
            floor = replace(floor, scale=_ALONG_UPDATE * floor.overall)
        if stand_in:
            scale_error = parameter_errors(prediction.rounded, expected, size).scale_error
            pooled = stand_in.floors[name]
            least = update_floor(recipe, step.before[name], Prediction(expected, expected), abs(scale_error))
            floor = ParameterFloor(max(floor.overall, pooled.overall), max(least, pooled.scale or 0))
        try:
            update = step.update(name, expected)
        except Malformed as problem:
            updates.add_problem(name, problem)
            continue
        if _has_lost_precision(step.before[name], update, expected, step.evidence.source.dtype):
            updates.add_problem(name, _NO_MASTER)
        updates.add(name, update, expected, size, floor)
        if step.evidence.trace.chose_its_tokens or recipe.muon:
            step.misfits[name] = misfit(update, expected)
        if step.recipe(name) and not comparer.tolerance:
            step.decays.append(
                Decay.of(name, step.before[name], update, expected, floor.overall * size, recipe)
            )
    findings = updates.findings()
    findings = with_decay_findings(findings, step.decays, comparer.limits.scale, noun)
    if failures(findings):
        updates.plot_worst()
    # In a warm-up the first rates are too small to show anything, which must not count as a noisy floor.
    peak = max(map(cell.recipe.rate, range(len(cell.recipe.rates[: cell.steps]))), default=0)
    is_at_peak_rate = step.rate >= peak
    return [
        replace(finding, is_of_update=True, is_relative=finding.is_relative and is_at_peak_rate)
        for finding in findings
    ]


def misfit(update: Tensor, expected: Tensor) -> float:
    """The sine of their angle, which no wrong factor changes."""
    sizes = spill.exact_norm(update) * spill.exact_norm(expected)
    return math.sqrt(max(0.0, 1 - (spill.dot(update, expected) / sizes) ** 2)) if sizes else 1.0


def _has_lost_precision(before: Tensor, update: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether the master moved only to values of the 16-bit dtype, where it should lie between them."""
    if dtype == torch.float32:
        return False

    def num_between(values: Tensor) -> Tensor:
        return (values.to(dtype) != values).sum()

    if (
        any(num_between(before[rows] + update[rows]) for rows in spill.parts(update.shape))
        or not update.any()
    ):
        return False
    wanted = spill.each_part(lambda old, change: num_between((old + change).float()), before, expected)
    return bool(wanted.sum() >= _FEW_ELEMENTS)


def compare_clip(comparer: Comparer, step: Step, phase: str) -> Iterator[Finding]:
    """Judges the clip by itself: with a small eps, Adam's update hardly shows whether there was one."""
    applied = [rank.applied_clip_factor for rank in step.traced.ranks if rank.applied_clip_factor is not None]
    if step.clip >= NO_CLIP:
        return
    if applied:
        norm = total_norm(step.gradients)
        due = clip_factor(step.clip, norm)
        if wrong := [share for share in applied if not math.isclose(share, due, rel_tol=CLIP_TOLERANCE)]:
            fate = "never ran" if wrong[0] > 1 - CLIP_TOLERANCE else "is wrong"
            what = f"the optimizer got a gradient of norm {wrong[0] * norm:.3g} in {phase}"
            cause = f", {LOCAL_NORM}" if max(applied) > (1 + CLIP_TOLERANCE) * min(applied) else ""
            yield broken("", f"the clip at {step.clip:g} {fate}: {what}, not {due * norm:.3g}{cause}")
        if step.reported_norm is None:
            return
    yield from comparer.scalar(phase, Kind.GRAD_NORM, step.recording.pieces(Kind.GRAD_NORM))
    yield from _compare_own_norm(comparer, step, phase)


def _compare_own_norm(comparer: Comparer, step: Step, phase: str) -> Iterator[Finding]:
    """In 16 bits, the norm of the cell's own gradient is known far more exactly than that of the truth's."""
    if step.evidence.source.dtype == torch.float32 or step.reported_norm is None or not step.gradients:
        return
    exact = total_norm(step.gradients)
    if not 0 < exact < math.inf:
        yield broken("", f"the gradient of {phase} has the norm {exact}")
        return
    in_fp32 = torch.nn.utils.get_total_norm(step.gradients.values()).item()
    what = f"the gradient norm of {phase} is {step.reported_norm:.7g}, but its own gradient has {exact:.7g}"
    floor = max(comparer.least_floor, abs(in_fp32 / exact - 1))
    yield Finding("", what, abs(step.reported_norm / exact - 1), floor, comparer.limits.norm, rule="norm")
