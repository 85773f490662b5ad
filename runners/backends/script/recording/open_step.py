"""A step that an optimizer has begun. Another may follow it, or the script may copy its masters back."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from torch import Tensor

from runners.backends.rank.rates import RaisedRates
from runners.backends.script.adapter import TrainedModel
from runners.backends.script.passes.watch import Pass
from runners.backends.script.recording.blueprints import describe_other
from runners.backends.script.recording.clips import other_clips
from runners.backends.script.recording.optimizers import read_recipe, rounds_its_updates
from runners.backends.script.steps.stepping import Clipping, ReadsClipped, ReadsState, StateTensor, Stepper
from runners.cell import Cell
from runners.declared import phases
from runners.observe.pieces import Kind, Piece
from runners.observe.sink import Sink
from runners.recipe import NO_CLIP, CannotFollow
from runners.trace.update_record import Group, OtherOptimizer, UpdateRecord, state_name

States = Mapping[Tensor, Mapping[str, Any]]  # by parameter


class OpenStep:
    def __init__(
        self, cell: Cell, number: int, model: TrainedModel, stepper: Stepper, passes: list[Pass]
    ) -> None:
        self._cell, self.number, self._model, self.stepper, self.passes = cell, number, model, stepper, passes
        self.sink = Sink(set(Kind))
        self.loss_scale = stepper.loss_scale
        self.clipping = Clipping()
        self.stepped: set[str] = set()
        self._names: dict[Tensor, list[str]] = defaultdict(list)  # a flat or fused tensor has several
        for name, parameter in model.parameters.items():
            self._names[parameter].append(name)
        self._groups: list[Group] = []
        self._others: list[OtherOptimizer] = []
        self._loaded_steps: dict[str, int] = {}
        self._obstacle: str | None = None
        self._needs_masters = True

    def before_update(self, stepper: Stepper, rates: RaisedRates) -> None:
        """Call this for each optimizer, just before it steps."""
        groups = [group for group in stepper.groups(list(self._names)) if group[2]]
        members = {name for *_, held in groups for name in self._names_of(held)}
        if self._cell.num_steps:
            self._record_gradients(stepper, members)
        self.stepped |= members
        self._needs_masters &= all(rounds_its_updates(optimizer) for optimizer, *_ in groups)
        by_optimizer = defaultdict(list)
        for optimizer, group, held in groups:
            by_optimizer[optimizer].append((rates.settings(optimizer, group), held))
        for optimizer, its_groups in by_optimizer.items():
            try:
                self._record_optimizer(stepper, optimizer, its_groups)
            except CannotFollow as what:
                self._obstacle = str(what)

    def _names_of(self, parameters: Sequence[Tensor]) -> list[str]:
        return [name for parameter in parameters for name in self._names[parameter]]

    def _record_gradients(self, stepper: Stepper, members: set[str]) -> None:
        # Each gradient is read at the step of the optimizer that owns it: only then is it unscaled.
        fresh = members - self.stepped if self.stepped else set(self._model.parameters)
        self.sink.pieces = [(kind, piece) for kind, piece in self.sink.pieces if piece.name not in fresh]
        self.sink.gradients(piece for piece in self._model.gradients(stepper) if piece.name in fresh)
        if isinstance(stepper, ReadsClipped):
            clipped = self._in_truths_shapes(stepper, stepper.clipped)
            self.sink.extend(Kind.CLIPPED, (piece for piece in clipped if piece.name in fresh & members))

    def _in_truths_shapes(
        self, stepper: Stepper, read: Callable[[str, Any], Iterator[Piece]]
    ) -> Iterator[Piece]:
        return self._model.gradients(cast(Stepper, _InPlaceOfGradients(stepper, read)))

    def _record_optimizer(
        self, stepper: Stepper, optimizer: Any, groups: Sequence[tuple[Mapping[str, Any], list[Tensor]]]
    ) -> None:
        recipes = [read_recipe(optimizer, settings, self._cell.recipe) for settings, _ in groups]
        for (settings, held), recipe in zip(groups, recipes, strict=True):
            rate = float(settings.get("lr") or 0.0)
            self._groups.append(
                Group(names=self._names_of(held), rate=rate, recipe=recipe if all(recipes) else None)
            )
        if phases.EVERY_STEP not in self._cell.recorded:
            return
        states: States = {}
        if not self.number and isinstance(stepper, ReadsState):
            states = {parameter: stepper.state(parameter) for _, held in groups for parameter in held}
            self._record_state(stepper, states)
        if not all(recipes):
            by_name = {name: state for parameter, state in states.items() for name in self._names[parameter]}
            self._others.append(describe_other(optimizer, groups, self._names, by_name))

    def _record_state(self, stepper: Stepper, states: States) -> None:
        def read(key: str, name: str, parameter: Tensor) -> Iterator[Piece]:
            if isinstance(value := cast(ReadsState, stepper).state(parameter).get(key), StateTensor):
                yield from value.pieces(name)

        for key in dict.fromkeys(key for state in states.values() for key in state):
            pieces = self._in_truths_shapes(stepper, partial(read, key))
            self.sink.extend(
                Kind.STATE, (replace(piece, name=state_name(piece.name, key)) for piece in pieces)
            )
        for parameter, state in states.items():
            if isinstance(state.get("step"), int | float | Tensor):
                self._loaded_steps |= dict.fromkeys(self._names[parameter], int(state["step"]))

    def close(self) -> UpdateRecord:
        """Call this once the weights are the new ones."""
        clipping = self.clipping
        clips = other_clips(clipping, self._names)
        # A clip of another model alone leaves a threshold and a norm that are not this one's.
        calls = clipping.calls or clipping.earlier_calls
        owners = {owner for call in calls for owner in call.owners}
        is_of_others = any(call.found_gradients for call in calls) and owners.isdisjoint(
            [*self._names, *clipping.stepped]
        )
        is_usual = not (clips or clipping.is_by_hand or is_of_others)
        if is_usual and clipping.norm is not None:
            self.sink.grad_norm(clipping.norm)
        # The judge works these out. But another class must get the very same bits, and a clip by hand that
        # is idle here may have changed another rank's part.
        if is_usual and not clipping.has_idle_hand_clip:
            kept = {name for other in self._others for name in other.names}
            pieces = self.sink.pieces
            self.sink.pieces = [
                (kind, piece) for kind, piece in pieces if kind is not Kind.CLIPPED or piece.name in kept
            ]
        if phases.EVERY_STEP in self._cell.recorded or (not self.number and self._cell.layout.zero):
            self.sink.extend(Kind.MASTER, self._model.masters(self.stepper))
        return UpdateRecord(
            rate=max((group.rate for group in self._groups), default=0.0),
            clip=clipping.threshold if is_usual and clipping.threshold is not None else NO_CLIP,
            groups=self._groups,
            other_optimizers=self._others,
            loaded_steps=self._loaded_steps,
            needs_masters=self._needs_masters,
            applied_clip_factor=clipping.applied_factor,
            other_clips=clips,
            is_clipped_by_hand=clipping.is_by_hand,
            has_idle_hand_clip=clipping.has_idle_hand_clip,
            is_scaled_twice=any(clipping.scalings[tensor] > 1 for tensor in clipping.stepped),
            follows_late_clip=clipping.follows_late_clip,
            has_outsiders=clipping.has_outsiders,
            rescaled=clipping.rescaled,
            optimizer_obstacle=self._obstacle,
            loss_scale=self.loss_scale,
        )


class _InPlaceOfGradients:
    """A `Stepper` that gives other tensors as the gradients, which the model then names and cuts up alike."""

    def __init__(self, stepper: Stepper, read: Callable[[str, Any], Iterator[Piece]]) -> None:
        self._stepper, self.gradient = stepper, read

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stepper, name)
