"""Turns a script's passes and updates into a trace."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace

from runners.backends.hooks.engine_products import counting_engine_products
from runners.backends.rank.rates import RaisedRates
from runners.backends.script.adapter import TrainedModel
from runners.backends.script.hosting.host import Host
from runners.backends.script.models.adapters import watch_models
from runners.backends.script.passes.watch import Pass, PassWatch
from runners.backends.script.recording.chooser import ModelChooser
from runners.backends.script.recording.doubts import forward_doubts, training_doubts
from runners.backends.script.recording.losses.step_loss import LOSS_KINDS, StepLoss
from runners.backends.script.recording.merging import calls_merge
from runners.backends.script.recording.open_step import OpenStep
from runners.backends.script.recording.start import record_start
from runners.backends.script.steps.stepping import Clipping, Stepper
from runners.backends.script.wrapping import ours
from runners.declared import phases
from runners.errors import UsageError
from runners.observe.pieces import Kind, Piece
from runners.observe.sink import Sink
from runners.trace.loss_record import LossRecord
from runners.trace.records import RankStep, RankTrace
from runners.trace.update_record import UpdateRecord
from runners.trace.writer import TraceWriter

_OF_A_STEP = {Kind.ROUTING, *LOSS_KINDS}
_MAX_PASSES = 1024  # in one step
_MAX_RECORDED_BYTES = 2 << 30  # of all ranks' activations; the reference needs ten times as much


class Recorder:
    def __init__(self, host: Host, on_step: Callable[[], None]) -> None:
        """`on_step` is called after each step is recorded."""
        self.host = host
        self._job = job = host.job
        self._cell = job.cell
        self._on_step = on_step
        self.watch = PassWatch(self._before_pass, job.keeps_noise)
        self.loss = StepLoss(job.cell, self.watch)
        watch_models(host, self.watch, self.loss.may_reveal_adapters)
        self.trace = TraceWriter(job.folder, host.rank, RankTrace(layout=job.cell.layout))
        self._rates = RaisedRates(job.cell.recipe)
        self._skipped_scales: list[float] = []
        self._num_dropped_nan_passes = self._num_dropped_batches = 0
        self.num_idle_passes = 0
        self.model: TrainedModel | None = None
        self.stepper: Stepper | None = None  # that of the latest step
        self._chooser = ModelChooser(self.watch, job.cell.model.is_own)
        self._open: OpenStep | None = None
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
            self._counting.enter_context(counting_engine_products(self._cell))
        self._require_room(num_positions + sum(forward.inputs.ids.numel() for forward in self.watch.passes))
        return {*_OF_A_STEP, *self._cell.recorded.get(phases.FORWARD, ())}

    @property
    def _most_tokens(self) -> int:
        traits, num_ranks = self._cell.model.traits, self._cell.layout.num_ranks
        each_token = 4 * (traits.vocab_size + 2 * traits.num_layers * traits.hidden_size)
        return _MAX_RECORDED_BYTES // (each_token * num_ranks)

    def _require_room(self, num_tokens: int) -> None:
        if num_tokens > self._most_tokens:
            hint = "" if self._cell.model.miniature else ", or add miniature=true"
            raise UsageError(
                f"A step of the script has over {self._most_tokens:,} tokens on a rank, which is too many to "
                f"replay. Give it a smaller batch or length{hint}."
            )

    def _passes_to_judge(self, stepper: Stepper) -> list[Pass]:
        """Empty if this optimizer steps no model, or another one."""
        if not (passes := self._open.passes if self._open else self._chooser.passes_for(stepper)):
            return []
        self.model = self.model or passes[0].adapter.open(passes[0].model)
        if self._chooser.is_of_a_critic(stepper, self.model):
            return []
        self.stepper = stepper
        if self._counting:  # an optimizer such as Muon has products of its own
            self._counting.close()
        return passes

    @ours
    def before_update(self, stepper: Stepper) -> bool:
        if not (passes := self._passes_to_judge(stepper)):
            return False
        assert self.model
        if not self._open:
            self._open = OpenStep(self._cell, len(self.trace.record.steps), self.model, stepper, passes)
        self._open.before_update(stepper, self._rates)
        if not self.trace.record.model:
            record_start(self.host, self.trace, self.model, stepper, passes[0].autocasts)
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
        self._open = None
        self.loss.forget()
        self.watch.passes.clear()

    @ours
    def close_step(self) -> None:
        if not (step := self._open) or not self.model:
            return
        self._count_idle_passes(step.passes)
        loss = self.loss.close(step.passes, step.sink, step.loss_scale)
        self._forget_step()
        update = step.close()
        by_token = _joined(step.passes)
        step.sink.pieces += [(kind, piece) for kind, piece in by_token if kind in _OF_A_STEP]
        self.trace.save_phase(phases.step_phase(step.number), step.sink)
        if not step.number:
            forward = Sink(())
            forward.pieces += [(kind, piece) for kind, piece in by_token if kind not in LOSS_KINDS]
            self.trace.save_phase(phases.FORWARD, forward)
        steps = (*self.trace.record.steps, self._describe_step(step, loss, update))
        self.trace.update(steps=steps, had_noise=self.watch.had_noise, trains_critic=bool(self.watch.critics))
        self._skipped_scales, self._num_dropped_nan_passes, self._num_dropped_batches = [], 0, 0
        if self.is_done and phases.TRAINED in self._cell.recorded:
            self._record_end(self.model, step.stepper)
        self._on_step()

    def _record_end(self, model: TrainedModel, stepper: Stepper) -> None:
        weights, masters = model.weights(stepper), model.masters(stepper)
        self.trace.save_pieces(phases.TRAINED, {Kind.WEIGHT: weights, Kind.MASTER: masters})
        program, held = self.host.program_file, self.trace.record.model
        if program and held and held.adapter and calls_merge(program) and (merged := model.merged(stepper)):
            self.trace.save_pieces(phases.MERGED, {Kind.WEIGHT: merged})

    def _describe_step(self, step: OpenStep, loss: LossRecord, update: UpdateRecord) -> RankStep:
        passes = step.passes
        return RankStep(
            phase=phases.step_phase(step.number),
            rows=[
                row.but(fields=forward.outputs.fields.get(number, {}))
                for i, forward in enumerate(passes)
                for number, row in enumerate(forward.inputs.rows(forward.targets, self.trace.rank, i))
            ],
            forward_doubts=list(forward_doubts(passes, self._cell.model.traits)),
            training_doubts=list(training_doubts(passes, step.clipping, self.num_idle_passes)),
            has_logits=all(forward.sink.num_positions for forward in passes if forward.has_head),
            is_finite=all(one.is_finite for one in passes),
            num_dropped_batches=self._num_dropped_batches,
            skipped_scales=self._skipped_scales,
            num_dropped_nan_passes=self._num_dropped_nan_passes,
            **dict(loss),
            **dict(update),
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
