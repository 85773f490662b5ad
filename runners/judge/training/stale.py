"""Finds the weights that a step's forward pass took from before the last update."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from runners.declared.phases import step_phase
from runners.judge.assemble import Malformed
from runners.judge.compare.activations import Comparer
from runners.judge.evidence import Evidence
from runners.judge.explain.causes import assembled_gradients, gradient_at
from runners.judge.floors.parameter_floors import gradient_sizes
from runners.observe import spill
from runners.observe.pieces import Kind

Tensors = Mapping[str, Tensor]
_MATCHES = 0.4  # a part of a module may be stale, as one rank's shard, so less than 1 counts
_WHOLLY = 0.9


@dataclass(frozen=True)
class _Guess:
    name: str
    members: frozenset[str]
    # Of the gradient's error and the one that these stale weights would cause: 1 if they are equal, and less
    # if they differ in direction or in size.
    match: float


def stale_weights(
    evidence: Evidence, comparer: Comparer, number: int, masters: Tensors, older: Tensors
) -> str | None:
    """The cause, if some account for this step's wrong gradient. `older` are from before the update."""
    try:
        search = _Search(evidence, comparer, number, masters, older)
    except Malformed:
        return None
    parameters, embedding = evidence.traits.parameters, evidence.traits.anatomy.embedding
    modules = defaultdict(set)
    for name in masters:
        modules[name.removesuffix(".weight").removesuffix(".bias")].add(name)
    # Autocast keeps its casts of these.
    linear = [
        names
        for module, names in modules.items()
        if module != embedding and any(masters[name].ndim > 1 for name in names)
    ]
    guesses = [
        search.guess("the weights", set(masters)),
        search.guess("the linear layers' weights", set().union(*linear)),
    ]
    # Each guess costs a pass of the truth, which is too slow for naming a cause on a real checkpoint.
    if _best(guesses).match < _WHOLLY and (evidence.cell.model.miniature or evidence.cell.recipe.is_raised):
        kinds = defaultdict(set)
        for name in masters:
            kinds[parameters[name].local_name.removesuffix(".weight").removesuffix(".bias")].add(name)
        by_kind = [search.guess(f"the weights of {kind}", names) for kind, names in kinds.items()]
        within = {module: names for module, names in modules.items() if names < _best(by_kind).members}
        guesses += by_kind
        guesses += [search.guess(f"the weights of {module}", names) for module, names in within.items()]
    best = _best(guesses)
    if best.match < _MATCHES:
        return None
    return f"the forward pass is stale: it ran with {best.name} from before the last update"


def _best(guesses: list[_Guess]) -> _Guess:
    return max(guesses, key=lambda guess: guess.match)


class _Search:
    def __init__(
        self, evidence: Evidence, comparer: Comparer, number: int, masters: Tensors, older: Tensors
    ) -> None:
        phase, reference = step_phase(number), comparer.reference
        self._evidence, self._masters, self._older = evidence, masters, older
        self._batch, self._routing = evidence.steps[number].batch, reference.routing(phase)
        own, _ = assembled_gradients(evidence, phase)
        self._truth = {name: reference.tensor(phase, Kind.GRAD, name) for name in own}
        floors = reference.gradient_floors(phase)
        sizes = gradient_sizes(
            comparer.parameters, {name: truth.norm().item() for name, truth in self._truth.items()}
        )
        # Each parameter's error counts in units of its own floor.
        self._units = {name: max(floors[name].rms, comparer.least_floor) * sizes[name] for name in own}
        self._error = self._error_of(own)

    def guess(self, name: str, members: set[str]) -> _Guess:
        mixed = {key: (self._older if key in members else self._masters)[key] for key in self._masters}
        error = self._error_of(gradient_at(self._evidence, mixed, self._batch, self._routing))
        squares = self._product(error, error) + self._product(self._error, self._error)
        match = 2 * self._product(error, self._error) / (squares or math.inf)
        return _Guess(name, frozenset(members), match if math.isfinite(match) else 0.0)

    def _error_of(self, gradients: Tensors) -> Tensors:
        return {
            name: spill.elementwise(torch.sub, gradients[name], truth) for name, truth in self._truth.items()
        }

    def _product(self, left: Tensors, right: Tensors) -> float:
        return sum(spill.dot(left[name], right[name]) / unit / unit for name, unit in self._units.items())
