"""Turns a script's passes and updates into a trace."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import torch

from runners.backends.rank.rates import RaisedRates
from runners.backends.rank.weight_diffs import mismatches
from runners.backends.script.adapter import ModelAdapter, TrainedModel
from runners.backends.script.passes.watch import Pass, PassWatch
from runners.backends.script.recording.doubts import forward_doubts, training_doubts
from runners.backends.script.recording.merging import calls_merge
from runners.backends.script.recording.optimizers import read_recipe, rounds_its_updates
from runners.backends.script.recording.step_loss import StepLoss
from runners.backends.script.steps.stepping import Clipping, Stepper
from runners.backends.script.wrapping import ours
from runners.declared import phases
from runners.errors import UsageError
from runners.jobs.specs import ScriptJob
from runners.models.batch import IGNORED
from runners.models.checkpoint.source import open_source
from runners.observe.pieces import Kind, Piece
from runners.observe.sink import Sink
from runners.parameters import Role
from runners.recipe import NO_CLIP, CannotFollow
from runners.trace.records import Group, LossShape, RankStep, RankTrace
from runners.trace.writer import TraceWriter

_OF_THE_LOSS = {Kind.TOKEN_LOSS, Kind.TOKEN_WEIGHT, Kind.LOGIT_GRAD}
_OF_A_STEP = {Kind.ROUTING, *_OF_THE_LOSS}
_MAX_PASSES = 1024  # in one step
_MAX_RECORDED_BYTES = 2 << 30  # of all ranks' activations; the reference needs ten times as much


@dataclass
class _OpenStep:
    """One that an optimizer has begun. Another may follow it, or the script may copy its masters back."""

    stepper: Stepper
    sink: Sink
    passes: list[Pass]
    loss_scale: float
    groups: list[Group] = field(default_factory=list)
    stepped: set[str] = field(default_factory=set)
    obstacle: str | None = None
    needs_masters: bool = True
    clipping: Clipping = field(default_factory=Clipping)

    @property
    def balances(self) -> bool:
        return any(one.balances for one in self.passes)


class Recorder:
    def __init__(self, job: ScriptJob, rank: int, adapter: ModelAdapter, on_step: Callable[[], None]) -> None:
        """`on_step` is called after each step is recorded."""
        self._job = job
        self._cell = job.cell
        self._adapter = adapter
        self._on_step = on_step
        self.watch = PassWatch(job.cell.model.traits, adapter, self._before_pass)
        self.balancing_coefficient: float | None = None  # TRL's, in place of that of the model's config
        self.trace = TraceWriter(job.folder, rank, RankTrace(layout=job.cell.layout))
        self._rates = RaisedRates(job.cell.recipe)
        self.loss = StepLoss()
        self._skipped_scales: list[float] = []
        self._num_dropped_nan_passes = self._num_dropped_batches = 0
        self.num_idle_passes = 0
        self.model: TrainedModel | None = None
        self._open: _OpenStep | None = None
        self._counting: ExitStack | None = None

    @property
    def is_done(self) -> bool:
        return len(self.trace.record.steps) >= max(1, self._cell.num_steps)

    def _before_pass(self, num_positions: int) -> Collection[Kind]:
        self.close_step()
        if self.is_done:  # the script has caught what stopped it
            self._on_step()
        if (count := len(self.watch.passes)) >= _MAX_PASSES:
            raise UsageError(f"the script never steps: it ran {count} forward passes with no optimizer step")
        if self.trace.record.steps:
            return _OF_A_STEP
        if not self._counting:
            self._counting = ExitStack()
            self._counting.enter_context(
                self.trace.counting_products(self._cell, phases.FIRST_STEP, Sink(()))
            )
        self._require_room(num_positions + sum(forward.inputs.ids.numel() for forward in self.watch.passes))
        return {*_OF_A_STEP, *self._cell.recorded.get(phases.FORWARD, ())}

    def _require_room(self, num_tokens: int) -> None:
        traits, num_ranks = self._cell.model.traits, self._cell.layout.num_ranks
        each_token = 4 * (traits.vocab_size + 2 * traits.num_layers * traits.hidden_size)
        if num_tokens > (most := _MAX_RECORDED_BYTES // (each_token * num_ranks)):
            raise UsageError(
                f"A step of the script has over {most:,} tokens on a rank, which is too many to replay. "
                "Give it a smaller batch or length, or add miniature=true."
            )

    @ours
    def before_update(self, stepper: Stepper) -> bool:
        trained = [forward for forward in self.watch.passes if forward.is_trained]
        passes = self._open.passes if self._open else trained
        if not passes:
            return False
        if len({id(forward.model) for forward in passes}) > 1:
            raise CannotFollow("a script that trains several models")
        if not self.model:
            self.model = self._adapter.open(passes[0].model)
        names = {parameter: name for name, parameter in self.model.parameters.items()}
        groups = stepper.groups(list(names))
        if not self.trace.record.model:
            self._record_start(self.model, stepper, passes[0].autocasts)
        if not self._open:
            sink = Sink({Kind.LOSS, Kind.GRAD, Kind.GRAD_NORM, Kind.MASTER})
            self._open = _OpenStep(stepper, sink, passes, stepper.loss_scale)
            self._open.sink.loss(self.loss.value / stepper.loss_scale)
        step, members = self._open, {names[parameter] for *_, held in groups for parameter in held}
        if self._cell.num_steps:
            # Each gradient is read at the step of the optimizer that owns it: only then is it unscaled.
            fresh = members - step.stepped if step.stepped else set(names.values())
            step.sink.pieces = [(kind, piece) for kind, piece in step.sink.pieces if piece.name not in fresh]
            step.sink.gradients(piece for piece in self.model.gradients(stepper) if piece.name in fresh)
        step.stepped |= members
        step.needs_masters &= all(rounds_its_updates(optimizer) for optimizer, *_ in groups)
        for optimizer, group, held in groups:
            if not held:
                continue
            settings, recipe = self._rates.settings(optimizer, group), None
            try:
                recipe = read_recipe(optimizer, settings, self._cell.recipe)
            except CannotFollow as what:
                step.obstacle = str(what)
            rate = float(settings.get("lr") or 0.0)
            step.groups.append(
                Group(names=[names[parameter] for parameter in held], rate=rate, recipe=recipe)
            )
        return True

    @ours
    def after_update(self, stepper: Stepper, clipping: Clipping, weights_are_updated: bool) -> None:
        assert self._open and self.trace.record.model
        self._open.clipping = clipping
        if weights_are_updated and self._open.stepped >= set(self.trace.record.model.trained):
            self.close_step()

    def skip_update(self, loss_scale: float) -> None:
        if self.watch.passes:
            self._skipped_scales.append(loss_scale)
        num_nan_passes = sum(not one.is_finite for one in self.watch.passes)
        self._num_dropped_nan_passes += max(num_nan_passes, self.loss.num_not_finite)
        self._forget_step()

    def _count_idle_passes(self, trained: Sequence[Pass]) -> None:
        for idle in (one for one in self.watch.passes if not one.is_trained):
            self.num_idle_passes += 1
            self._num_dropped_nan_passes += not idle.is_finite
            # A pass in eval mode is an evaluation, and one over a trained batch gives old log-probabilities.
            is_repeated = any(idle.inputs.ids.equal(one.inputs.ids) for one in trained)
            self._num_dropped_batches += idle.is_training and not is_repeated

    def _forget_step(self) -> None:
        self._open, self.loss = None, StepLoss()
        self.watch.passes.clear()

    def _record_start(self, model: TrainedModel, stepper: Stepper, autocasts: bool) -> None:
        """The weights are still those that were loaded."""
        held = model.describe(stepper, autocasts)
        given = self._cell.model.traits.parameters.with_role(Role.ADAPTER)
        if given and set(given) != held.adapter_shapes.keys():
            raise UsageError(
                "The script does not train the adapter that it gets as {model}. Name its base model."
            )
        self.trace.update(model=held)
        cell = held.applied_to(self._cell)
        source = open_source(
            cell.but(model=cell.model.but(adapter=self._cell.model.adapter)), self._job.weights
        )
        adapter = [piece for piece in model.weights(stepper) if piece.name in held.adapter_shapes]
        sink = Sink(())
        sink.pieces += mismatches(
            model.weights(stepper), source, unchecked=() if self._cell.model.adapter else held.adapter_shapes
        )
        self.trace.save_phase(phases.INITIAL, sink)
        masters = model.masters(stepper) if phases.EVERY_STEP in self._cell.recorded else ()
        self.trace.save_pieces(phases.UNTRAINED, {Kind.WEIGHT: adapter, Kind.MASTER: masters})

    @ours
    def close_step(self) -> None:
        if not (step := self._open) or not self.model:
            return
        number, recorded = len(self.trace.record.steps), self._cell.recorded
        self._count_idle_passes(step.passes)
        shape = self.loss.read_shape(
            step.passes, getattr(torch, self._cell.dtype.torch_name), step.loss_scale
        )
        has_whole_gradient = shape != "unseen" and not (self.loss.has_bypass or step.balances)
        self._forget_step()
        if step.clipping.norm is not None:
            step.sink.grad_norm(step.clipping.norm)
        if phases.EVERY_STEP in recorded or (not number and self._cell.layout.zero):
            step.sink.extend(Kind.MASTER, self.model.masters(step.stepper))
        by_token = _joined(step.passes)
        step.sink.pieces += [(kind, piece) for kind, piece in by_token if kind in _OF_A_STEP]
        self.trace.save_phase(phases.step_phase(number), step.sink)
        if not number and self._counting:
            self._counting.close()
            forward = Sink(())
            forward.pieces += [(kind, piece) for kind, piece in by_token if kind not in _OF_THE_LOSS]
            self.trace.save_phase(phases.FORWARD, forward)
        steps = (*self.trace.record.steps, self._describe_step(step, shape, has_whole_gradient))
        self.trace.update(steps=steps, had_noise=self.watch.had_noise)
        self._skipped_scales, self._num_dropped_nan_passes, self._num_dropped_batches = [], 0, 0
        if self.is_done and phases.TRAINED in recorded:
            weights, masters = self.model.weights(step.stepper), self.model.masters(step.stepper)
            self.trace.save_pieces(phases.TRAINED, {Kind.WEIGHT: weights, Kind.MASTER: masters})
            script = self._cell.backend.script
            if script and calls_merge(script) and (merged := self.model.merged(step.stepper)):
                self.trace.save_pieces(phases.MERGED, {Kind.WEIGHT: merged})
        self._on_step()

    def _describe_step(self, step: _OpenStep, shape: LossShape, has_whole_gradient: bool) -> RankStep:
        passes, coefficient = step.passes, self.balancing_coefficient
        if coefficient is None:
            coefficient = getattr(passes[0].model.config, "router_aux_loss_coef", None) or 0.0
        return RankStep(
            phase=phases.step_phase(len(self.trace.record.steps)),
            rate=max((group.rate for group in step.groups), default=0.0),
            rows=[
                row
                for i, forward in enumerate(passes)
                for row in forward.inputs.rows(forward.targets, self.trace.rank, i)
            ],
            forward_doubts=list(forward_doubts(passes, self._cell.model.traits)),
            training_doubts=list(training_doubts(passes, step.clipping, self.num_idle_passes)),
            needs_masters=step.needs_masters,
            has_logits=all(forward.sink.num_positions for forward in passes),
            is_finite=all(one.is_finite for one in passes),
            balancing_coefficient=coefficient if step.balances else 0.0,
            num_dropped_batches=self._num_dropped_batches,
            labels_padding=any((one.targets[~one.inputs.is_real] != IGNORED).any() for one in passes),
            loss_shape=shape,
            has_whole_gradient=has_whole_gradient,
            groups=step.groups,
            clip=NO_CLIP if step.clipping.threshold is None else step.clipping.threshold,
            applied_clip_factor=step.clipping.applied_factor,
            rescaled=step.clipping.rescaled,
            is_clamped=step.clipping.is_clamped,
            clip_obstacle=step.clipping.obstacle,
            optimizer_obstacle=step.obstacle,
            loss_scale=step.loss_scale,
            skipped_scales=self._skipped_scales,
            num_dropped_nan_passes=self._num_dropped_nan_passes,
        )


def _joined(passes: list[Pass]) -> list[tuple[Kind, Piece]]:
    """The passes' pieces, with this rank's tokens numbered through."""
    pieces, first = [], 0
    for forward in passes:
        forward.report_token_losses()
        for kind, piece in forward.sink.pieces:
            assert piece.tokens is not None
            pieces.append((kind, replace(piece, tokens=piece.tokens + first)))
        first += int(forward.inputs.is_real.sum())
    return pieces
