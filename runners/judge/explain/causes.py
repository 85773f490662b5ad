"""Says what a wrong loss or gradient is, where it is a known mistake: a factor, another mean, a stale sum."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from runners.declared.check_specs import CheckSpec
from runners.declared.phases import FIRST_STEP, FORWARD, step_phase
from runners.errors import first_few
from runners.judge.assemble import Malformed, assemble
from runners.judge.compare.activations import Comparer
from runners.judge.compare.factors import name_factor
from runners.judge.evidence import Evidence
from runners.judge.floors.distances import activation_errors
from runners.judge.reference.tensors import floor_key
from runners.judge.scripts.declared_loss import known_mistake
from runners.models.batch import Batch
from runners.models.training.token_weights import OtherMean, last_microbatches, other_means
from runners.observe import spill
from runners.observe.pieces import Kind
from runners.observe.sink import Sink

Gradient = Mapping[str, Tensor]


@dataclass(frozen=True)
class _Fit:
    scale: float  # by which the candidate comes closest
    rest: float  # what is then left, relative to the gradient that is explained

    @classmethod
    def of(cls, own: Gradient, candidate: Gradient) -> "_Fit":
        def dot(left: Gradient, right: Gradient) -> float:
            return sum(spill.dot(left[name], right[name]) for name in left)

        scale = dot(own, candidate) / (dot(candidate, candidate) or math.inf)
        rest = {
            name: spill.elementwise(partial(torch.sub, alpha=scale), grad, candidate[name])
            for name, grad in own.items()
        }
        return cls(scale, math.sqrt(dot(rest, rest) / (dot(own, own) or math.nan)))


def gradient_cause(
    evidence: Evidence, comparer: Comparer, number: int, masters: Gradient | None
) -> str | None:
    """Why the gradient of this step is wrong. `masters` are the weights before it, if not the source's."""
    phase, reference, cell = step_phase(number), comparer.reference, evidence.cell
    try:
        own, differing = assembled_gradients(evidence, phase)
        earlier = assembled_gradients(evidence, step_phase(number - 1))[0] if number else None
    except Malformed:
        return None
    if differing and cell.layout.dp > 1:
        which = first_few(differing, 1)
        return f"the gradient is not reduced across the ranks, each of which keeps its own for {which}"
    if differing:
        which = first_few(differing, 1)
        return f"the gradient is not summed over the ranks that share {which}, each of which keeps its own"
    if not own:
        return None
    if mistake := known_mistake(cell, evidence.steps[number], evidence.ranks(phase)):
        return mistake
    truth = {name: reference.tensor(phase, Kind.GRAD, name) for name in own}
    floor = max(reference.floors[floor_key(phase, Kind.GRAD_NORM)].rms, comparer.least_floor)
    noise, plain = floor * comparer.limits.parameter, _Fit.of(own, truth)
    if earlier and earlier.keys() == own.keys():
        added = _Fit.of(
            {name: spill.elementwise(torch.sub, grad, truth[name]) for name, grad in own.items()}, earlier
        )
        if added.scale > 0 and added.rest < 0.3:
            return "it still holds the gradient of the step before, as when zero_grad is missing"
    if not plain.rest > 1.5 * floor:
        return None
    batch, routing = evidence.steps[number].batch, reference.routing(phase)
    fits = [
        (_Fit.of(own, gradient_at(evidence, masters or {}, batch, routing, mean.weights)), mean)
        for mean in [*other_means(cell, batch), *last_microbatches(cell, batch)]
    ]
    fit, mean = min(fits, key=lambda pair: pair[0].rest, default=(plain, None))
    if mean and fit.rest <= min(noise, 0.7 * plain.rest):
        return describe_mean(evidence, batch, mean, fit.scale, 0.02)
    return None


def describe_mean(evidence: Evidence, batch: Batch, mean: OtherMean, scale: float, tolerance: float) -> str:
    if abs(scale - 1) <= tolerance or mean.is_any_multiple:
        return f"this is {mean.name}, not the mean over all labelled tokens{mean.hint}"
    factor = name_factor(scale, evidence.cell, batch, tolerance)
    return f"this is {scale:.3g} × {mean.name}" + (f", and {scale:.3g} is {factor}" if factor else "")


def assembled_gradients(evidence: Evidence, phase: str) -> tuple[dict[str, Tensor], list[str]]:
    """The cell's gradients, and the names of those on which its ranks disagree."""
    recording = evidence.ranks(phase)
    names = [name for name in evidence.source.trained if name in recording.names(Kind.GRAD)]
    assemblies = {name: evidence.parameter(recording, Kind.GRAD, name) for name in names}
    differing = [name for name, assembly in assemblies.items() if assembly.conflict]
    return {name: assembly.values for name, assembly in assemblies.items()}, differing


def gradient_at(
    evidence: Evidence, masters: Gradient, batch: Batch, routing: Gradient, weights: Tensor | None = None
) -> Gradient:
    """The truth's. `weights` are the factors of the tokens' cross entropies, in place of the objective's."""
    truth = evidence.comparison.truth
    truth.set_weights(masters or evidence.initial_masters())
    truth.backward(batch, Sink({Kind.ROUTING}), routing, weights=weights)
    return {name: grad.cpu() for name, grad in truth.gradients.items()}


def input_causes(evidence: Evidence, check: CheckSpec) -> Iterator[str]:
    """What is amiss with the rows or the loop, to add to the reason of a check that fails."""
    if _later_documents_alone_are_wrong(evidence):
        yield "packed documents attend to each other: only the first of each row is right"
    if evidence.steps:
        yield from evidence.steps[0].forward_doubts
        if check.trains:
            yield from evidence.steps[0].training_doubts


def _later_documents_alone_are_wrong(evidence: Evidence) -> bool:
    rows = evidence.batch.rows
    # For each token, whether another document comes before its own in the row.
    is_later = torch.tensor(
        [i > 0 for row in rows for i, document in enumerate(row.documents) for _ in document.ids]
    )
    final = evidence.traits.tapped_modules[-1]
    for key in (FORWARD, Kind.LAYER, final), (FORWARD, Kind.LOGITS, ""), (FIRST_STEP, Kind.TOKEN_LOSS, ""):
        if not is_later.any() or not evidence.has(key[0]) or floor_key(*key) not in evidence.reference.floors:
            continue
        truth = evidence.reference.tensor(*key)
        try:
            assembly = assemble(evidence.ranks(key[0]).pieces(*key[1:]), truth.shape)
        except Malformed:
            return False
        is_seen = assembly.copies.all(-1)
        if (parts := [is_seen & is_later, is_seen & ~is_later]) and all(part.any() for part in parts):
            later, first = (activation_errors(assembly.values[part], truth[part]).rms for part in parts)
            floor = max(evidence.reference.floors[floor_key(*key)].rms, torch.finfo(torch.float32).eps)
            return first <= floor * evidence.cell.limits.rms and later > 5 * max(first, floor)
    return False
