"""Puts one rank's engine through the phases that the cell's checks need, and records each."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import torch
import torch.distributed as dist

from runners.backends.protocol import Engine, Setup
from runners.backends.rank.generating import roll_out
from runners.backends.rank.weight_diffs import mismatches
from runners.backends.spec import spec_of
from runners.base.import_path import resolve
from runners.declared import phases
from runners.declared.runs import SAMPLER
from runners.generation import ADAPTER_FILE, Rollout, adapter_folder, rollout_file
from runners.jobs.outputs import BATCH
from runners.jobs.specs import RankJob
from runners.models.checkpoint.source import Source, open_source
from runners.models.hf.adapters import read_adapter
from runners.models.inputs.long_row import read_long_row
from runners.models.rollouts import make_request, scored_batch
from runners.observe.pieces import Kind, Piece
from runners.observe.sink import Sink
from runners.trace.records import RankStep, RankTrace
from runners.trace.writer import TraceWriter


class PhaseRunner:
    """Beside what the checks compare, it records the outlines and counts that witness layout and dtype."""

    def __init__(self, job: RankJob, engine: Engine, setup: Setup) -> None:
        self.job = job
        self.engine = engine
        self.setup = setup
        self.cell = job.cell
        self.recorded = job.cell.recorded
        self.long_row = None if job.reload else read_long_row(job.batch.parent)
        record = RankTrace(
            layout=setup.layout,
            steps=tuple(_planned_steps(job)),
            given_batch=setup.batch,
            long_row=self.long_row,
            reload=job.reload,
            updates=job.updates,
        )
        self.trace = TraceWriter(job.folder, dist.get_rank(), record)
        self._reports_weights = hasattr(engine, "weights")
        self._exports_plainly = bool(job.cell.backend.export) and not job.cell.model.adapter

    def run(self) -> None:
        self.trace.save_record()
        if self.job.reload:
            self._reload()
            return
        self._initial_weights()
        if phases.FORWARD in self.recorded or self._needs_forward_as_witness():
            self._forward(self.recorded.get(phases.FORWARD, ()))
        if phases.DECODE in self.recorded:
            self._decode()
        num_updates = self.cell.updates if self.cell.checks_that_need(SAMPLER) else 1
        for number in range(self.cell.num_steps):
            phase, update = phases.step_phase(number), number + num_updates - self.cell.num_steps
            self._step(phase, {*self.recorded.get(phases.EVERY_STEP, ()), *self.recorded.get(phase, ())})
            if update >= 0 and phases.TRAINED in self.recorded:
                self._record_trained(*phases.handed_phases(update, num_updates))
        if self.cell.saves_and_reloads:
            self.job.checkpoint.mkdir(exist_ok=True)
            self.engine.save(self.job.checkpoint)
            self._continue()
        # A merged model cannot be saved with its adapter, or train any further.
        if phases.TRAINED in self.recorded and self.cell.model.adapter:
            self._record_merged()

    def _record_trained(self, held: str, exported: str) -> None:
        self._record_weights(held, self.recorded.get(held, {Kind.WEIGHT}))
        if self._exports_plainly:
            with self._phase(exported, {Kind.WEIGHT}) as sink:
                sink.extend(Kind.WEIGHT, self._export())

    def _initial_weights(self) -> None:
        if phases.INITIAL in self.recorded:
            with self._phase(phases.INITIAL) as sink:
                sink.pieces += mismatches(self.engine.weights(), self.setup.source)
        elif self.cell.layout.splits_weights:
            with self._phase(phases.INITIAL, outlined={Kind.WEIGHT}) as sink:
                self._outline_weights(sink, Kind.WEIGHT)
                self._reports_weights = bool(sink.pieces)
        # An export that keeps its first result shows only if it is also called before training.
        # One that merges an adapter may leave a model that cannot train, so it is called only at the end.
        if self._exports_plainly and self.recorded.keys() & {phases.INITIAL, phases.TRAINED}:
            with self._phase(phases.EXPORTED) as sink:
                sink.pieces += mismatches(self._export(), self.setup.source)

    def _outline_weights(self, sink: Sink, kind: Kind) -> None:
        # No check has asked for them, so a class that leaves the method unfinished must still run.
        with suppress(NotImplementedError):
            if hasattr(self.engine, "weights"):
                sink.extend(
                    kind, self.engine.weights(master=True) if kind is Kind.MASTER else self.engine.weights()
                )

    def _needs_forward_as_witness(self) -> bool:
        if self.cell.num_steps:
            return self.cell.layout.splits_weights and not self._reports_weights
        if phases.DECODE in self.recorded:  # it witnesses the dtype itself
            return False
        # On a real checkpoint, a pass would cost far more than the check of the weights that was asked for.
        return self.cell.model.miniature

    def _export(self) -> Iterator[Piece]:
        assert self.cell.backend.export
        pairs = resolve(self.cell.backend.export)(self.engine.modules)  # type: ignore[attr-defined]
        may_untie = self.cell.model.adapter is not None
        return (self.setup.source.piece(name, tensor, may_untie) for name, tensor in pairs)

    def _record_merged(self) -> None:
        merge = self._export if self.cell.backend.export else getattr(self.engine, "merged_weights", None)
        if not merge:
            return
        with self._phase(phases.MERGED, {Kind.WEIGHT, Kind.MASTER}) as sink:
            sink.extend(Kind.MASTER, self.engine.weights(master=True))
            sink.extend(Kind.WEIGHT, merge())

    def _forward(self, kinds: Collection[Kind]) -> None:
        with (
            self._phase(phases.FORWARD, kinds, self._outlined_by_token(Kind.LOGITS)) as sink,
            torch.no_grad(),
        ):
            self.engine.forward(self.setup.batch, sink)
            if self.long_row:
                with sink.numbering_from(self.setup.batch.num_tokens):
                    self.engine.forward(self.long_row, sink)

    def _decode(self) -> None:
        rollout = self._generate(phases.DECODE)
        for number, folder in enumerate(self.job.updates):
            updated = self._generate(phases.synced_phase(number), self._update(folder))
            scored_batch(updated).write(self.job.folder / BATCH)
        if not self.job.updates and "forward" in spec_of(self.cell.backend).methods:
            with self._phase(phases.RESCORED, {Kind.LOGITS}) as sink, torch.no_grad():
                self.engine.forward(scored_batch(rollout), sink)

    def _update(self, folder: Path) -> Source:
        """Returns the weights that the sampler should now have."""
        if not self.cell.model.adapter:
            self.engine.update_weights(folder)
            return open_source(self.cell, folder)
        self.engine.update_adapter(adapter_folder(folder))
        adapter = read_adapter(self.cell.model, adapter_folder(folder) / ADAPTER_FILE)
        return open_source(self.cell, self.job.weights, adapter)

    def _generate(self, phase: str, update: Source | None = None) -> Rollout:
        request = make_request(self.cell, self.setup.batch)
        with self._phase(phase) as sink, torch.no_grad():
            rollout = roll_out(self.engine, request, self.setup.traits.vocab_size, sink)
            rollout.write(rollout_file(self.job.folder, phase))
            if update and self._reports_weights:
                sink.pieces += mismatches(self.engine.weights(), update)
        return rollout

    def _step(self, phase: str, kinds: Collection[Kind]) -> None:
        outlined = self._outlined_by_token(Kind.TOKEN_LOSS) if phase == phases.FIRST_STEP else set()
        if phase == phases.FIRST_STEP and self.cell.layout.zero:
            outlined.add(Kind.MASTER)
        with self._phase(phase, kinds, outlined) as sink:
            self.engine.train_step(self.setup.batch, sink)
            if Kind.MASTER in kinds:
                sink.extend(Kind.MASTER, self.engine.weights(master=True))
            elif Kind.MASTER in outlined:
                self._outline_weights(sink, Kind.MASTER)

    def _outlined_by_token(self, kind: Kind) -> set[Kind]:
        """The kinds whose outlines show how the ranks share out the tokens."""
        layout, outlined = self.cell.layout, set()
        if layout.dp * layout.cp > 1:
            outlined.add(kind)
        if layout.sp:
            outlined.add(Kind.LAYER)
        return outlined

    def _record_weights(self, phase: str, kinds: Collection[Kind]) -> None:
        with self._phase(phase, kinds) as sink:
            sink.extend(Kind.WEIGHT, self.engine.weights())
            if Kind.MASTER in kinds:
                sink.extend(Kind.MASTER, self.engine.weights(master=True))

    def _continue(self) -> None:
        for step in range(_num_continued_steps(self.job)):
            self._step(phases.continued_phase(step), self.recorded[phases.CONTINUED])

    def _reload(self) -> None:
        source = self.setup.source
        for piece in self.engine.weights():
            values = piece.tensor if piece.held is None else piece.tensor[piece.held]
            is_blank = piece.name in source.adapter if source.adapter else piece.name not in source.buffers
            if is_blank and not values.isnan().all():
                raise RuntimeError(
                    f"{piece.name} is not NaN before the load. Build the model from setup.source."
                )
        self.engine.load(self.job.checkpoint)
        self._record_weights(phases.INITIAL, {Kind.WEIGHT})
        self._forward({Kind.LOGITS})
        self._continue()
        # The steps have moved the masters, so they are stale unless this load refreshes them.
        if load_weights := getattr(self.engine, "load_weights", None):
            with suppress(NotImplementedError):
                load_weights(self.job.checkpoint)
                self._record_weights(phases.WEIGHTS_ONLY, {Kind.WEIGHT, Kind.MASTER})

    @contextmanager
    def _phase(
        self, name: str, kinds: Collection[Kind] = (), outlined: Collection[Kind] = ()
    ) -> Iterator[Sink]:
        print(f"matrix: phase {name}", flush=True)
        sink = Sink({Kind.ROUTING, *kinds}, outlined)
        counts = name in (phases.FORWARD, phases.DECODE, phases.FIRST_STEP) and not self.job.reload
        with self.trace.counting_products(self.cell, name, sink) if counts else nullcontext():
            yield sink
        self.trace.save_phase(name, sink)
        sink.pieces.clear()


def _planned_steps(job: RankJob) -> Iterator[RankStep]:
    recipe, num_steps = job.cell.recipe, job.cell.num_steps
    if not job.reload:
        for number in range(num_steps):
            yield RankStep(phase=phases.step_phase(number), rate=recipe.rate(number), clip=job.clip)
    starts_afresh = job.reload and not job.reload.restores_optimizer
    for number in range(_num_continued_steps(job)):
        rate = recipe.rate(0 if starts_afresh else num_steps + number)
        yield RankStep(phase=phases.continued_phase(number), rate=rate, clip=job.clip)


def _num_continued_steps(job: RankJob) -> int:
    """After a save or a load. Without the optimizer's state, only the run that loads takes a step."""
    cell = job.cell
    if not cell.saves_and_reloads:
        return 0
    if cell.reloads[0].restores_optimizer:
        return cell.recipe.num_continued_steps
    return 1 if job.reload else 0
