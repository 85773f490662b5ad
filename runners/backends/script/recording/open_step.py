"""A step that an optimizer has begun. Another may follow it, or the script may copy its masters back."""

from runners.backends.rank.rates import RaisedRates
from runners.backends.script.adapter import TrainedModel
from runners.backends.script.passes.watch import Pass
from runners.backends.script.recording.optimizers import read_recipe, rounds_its_updates
from runners.backends.script.steps.stepping import Clipping, Stepper
from runners.cell import Cell
from runners.declared import phases
from runners.observe.pieces import Kind
from runners.observe.sink import Sink
from runners.recipe import NO_CLIP, CannotFollow
from runners.trace.update_record import Group, UpdateRecord


class OpenStep:
    def __init__(
        self, cell: Cell, number: int, model: TrainedModel, stepper: Stepper, passes: list[Pass]
    ) -> None:
        self._cell, self.number, self._model, self.stepper, self.passes = cell, number, model, stepper, passes
        self.sink = Sink(set(Kind))
        self.loss_scale = stepper.loss_scale
        self.clipping = Clipping()
        self.stepped: set[str] = set()
        self._groups: list[Group] = []
        self._obstacle: str | None = None
        self._needs_masters = True

    def before_update(self, stepper: Stepper, rates: RaisedRates) -> None:
        """Call this for each optimizer, just before it steps."""
        names = {parameter: name for name, parameter in self._model.parameters.items()}
        groups = stepper.groups(list(names))
        members = {names[parameter] for *_, held in groups for parameter in held}
        if self._cell.num_steps:
            # Each gradient is read at the step of the optimizer that owns it: only then is it unscaled.
            fresh = members - self.stepped if self.stepped else set(names.values())
            self.sink.pieces = [(kind, piece) for kind, piece in self.sink.pieces if piece.name not in fresh]
            self.sink.gradients(piece for piece in self._model.gradients(stepper) if piece.name in fresh)
        self.stepped |= members
        self._needs_masters &= all(rounds_its_updates(optimizer) for optimizer, *_ in groups)
        for optimizer, group, held in groups:
            if not held:
                continue
            settings, recipe = rates.settings(optimizer, group), None
            try:
                recipe = read_recipe(optimizer, settings, self._cell.recipe)
            except CannotFollow as what:
                self._obstacle = str(what)
            rate = float(settings.get("lr") or 0.0)
            self._groups.append(Group(names=[names[member] for member in held], rate=rate, recipe=recipe))

    def close(self) -> UpdateRecord:
        """Call this once the weights are the new ones."""
        clipping = self.clipping
        if clipping.norm is not None:
            self.sink.grad_norm(clipping.norm)
        if phases.EVERY_STEP in self._cell.recorded or (not self.number and self._cell.layout.zero):
            self.sink.extend(Kind.MASTER, self._model.masters(self.stepper))
        return UpdateRecord(
            rate=max((group.rate for group in self._groups), default=0.0),
            clip=NO_CLIP if clipping.threshold is None else clipping.threshold,
            groups=self._groups,
            needs_masters=self._needs_masters,
            applied_clip_factor=clipping.applied_factor,
            rescaled=clipping.rescaled,
            is_clamped=clipping.is_clamped,
            clip_obstacle=clipping.obstacle,
            optimizer_obstacle=self._obstacle,
            loss_scale=self.loss_scale,
        )
