"""The inputs of a cell's checks: its traces, the source weights and the reference."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from runners.cell import Cell, Check
from runners.declared.phases import FIRST_STEP, FORWARD, UNTRAINED
from runners.declared.runs import MAIN
from runners.jobs.outputs import StrongerRun
from runners.jobs.reference import ReferenceSpec
from runners.jobs.specs import JudgeJob
from runners.judge.assemble import Assembly, Malformed, agreed_whole, whole
from runners.judge.compare.activations import Comparer
from runners.judge.compare.routing import read_routing, regrets, same_routing
from runners.judge.findings import Finding, broken
from runners.judge.reference.comparison import Comparison
from runners.judge.reference.model import ReferenceModel, Routing
from runners.judge.reference.models.truths import truth_of
from runners.judge.reference.optimizer import Replay
from runners.judge.reference.tensors import Reference
from runners.models.batch import Batch
from runners.models.checkpoint.source import Source, open_source
from runners.models.inputs.long_row import with_long_row
from runners.notes import not_witnessed
from runners.observe import spill
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.result import CheckResult
from runners.trace.reader import Trace

_FEW_PARAMETERS = 2_000_000  # several checks read the same tensors, which for such a model are kept


class Evidence:
    def __init__(self, job: JudgeJob, num_redraws: int = 0) -> None:
        self.job = job
        self.cell = job.cell
        self.num_redraws = num_redraws
        self.traits = job.cell.model.traits
        self.source = open_source(job.cell, job.weights)
        self.shared = Reference.open(job.reference)
        self.traces = {run: Trace(folder) for run, folder in job.traces.items()}
        self.trace = self.traces[MAIN]
        self.steps = self.trace.steps
        self.batch = self.trace.batch
        self.long_row = self.trace.first.long_row
        self.forward_batch = with_long_row(self.batch, self.long_row)
        self.stronger_run: StrongerRun | None = None
        self.comparers: dict[Check, Comparer] = {}
        self.notes: list[str] = []
        self._assembled: dict[tuple[Recording, Kind, str], Assembly] = {}
        # Of a check that has measured floors again by itself: the result that the first ones gave.
        self.near_misses: dict[Check, CheckResult] = {}
        self.confirmed: set[Check] = set()  # those that fail against such floors too
        # The optimizer's state and the master weights after the last step, once a check has followed all.
        self.replayed: tuple[Replay, Mapping[str, Tensor]] | None = None

    def not_witnessed(self, what: str, why: str) -> None:
        self.notes.append(not_witnessed(self.cell.backend.in_notes, f"{what}, because {why}"))

    def has(self, phase: str) -> bool:
        return self.trace.has(phase)

    def ranks(self, phase: str) -> Recording:
        """What the main run's ranks recorded in this phase."""
        return self.trace.recording(phase)

    def parameter(self, recording: Recording, kind: Kind, name: str, truth: Tensor | None = None) -> Assembly:
        """The values may be shared, so they must not be changed."""
        if assembly := self._assembled.get((recording, kind, name)):
            return assembly
        assembly = whole(recording.pieces(kind, name), self.source.tensors[name], truth)
        # Where the ranks disagree, the values depend on `truth`.
        if not assembly.conflict and self.traits.num_parameters < _FEW_PARAMETERS:
            self._assembled[recording, kind, name] = assembly
        return assembly

    def agreed(self, recording: Recording, kind: Kind, name: str) -> Tensor | None:
        """The recorded tensor itself, if each rank that has some of it has the same whole."""
        return agreed_whole(recording.pieces(kind, name), self.source.tensors[name])

    def values(self, recording: Recording, kind: Kind, name: str, truth: Tensor | None = None) -> Tensor:
        """In any dtype. They may be shared too."""
        agreed = self.agreed(recording, kind, name)
        return self.parameter(recording, kind, name, truth).values if agreed is None else agreed

    def in_fp32(self, recording: Recording, kind: Kind, name: str) -> Tensor:
        values = self.values(recording, kind, name)
        return values if values.dtype == torch.float32 else spill.keep(values, torch.float32)

    def gradient_reader(self, recording: Recording) -> Callable[[str, Tensor], Tensor]:
        def read(name: str, truth: Tensor) -> Tensor:
            # torch gives a parameter that the loss does not reach no gradient, and not one of zeros.
            if recording.names(Kind.GRAD) and not recording.pieces(Kind.GRAD, name) and not truth.any():
                return truth
            return self.values(recording, Kind.GRAD, name, truth)

        return read

    def unfrozen(self, recording: Recording) -> Iterator[Finding]:
        parameters = self.traits.parameters
        for name in recording.names(Kind.GRAD):
            is_frozen = name in parameters and not parameters[name].trains
            if is_frozen and any(piece.tensor.any() for _, piece in recording.pieces(Kind.GRAD, name)):
                yield broken(name, "it is frozen, and yet it has a gradient")

    def initial_masters(self) -> dict[str, Tensor]:
        """A script's may be finer than its weights, as when FSDP2 casts an fp32 checkpoint for each pass."""
        masters = {name: spill.keep(self.source.read(name), torch.float32) for name in self.source.trained}
        recorded = self.ranks(UNTRAINED).names(Kind.MASTER) if self.has(UNTRAINED) else []
        for name in masters.keys() & recorded:
            with suppress(Malformed):
                own = self.in_fp32(self.ranks(UNTRAINED), Kind.MASTER, name)
                if own.to(self.source.dtype_of(name)).equal(self.source.read(name)):
                    masters[name] = own
        return masters

    def distance_from_cast(self, recording: Recording, kind: Kind, name: str, master: Tensor) -> float:
        """How far the recorded tensor is from `master`, when both are cast to the dtype of the weight."""
        # An engine may cast a parameter that Hugging Face keeps in fp32. The outputs show its cost.
        dtypes = {self.source.dtype_of(name), *([self.source.dtype] if name in self.source.shapes else [])}
        distances = []
        for dtype in dtypes:
            expected = spill.keep(master, dtype)
            values = self.values(recording, kind, name, expected)
            if kind is Kind.MASTER:
                values = spill.keep(values, dtype)
            distances.append(spill.largest_difference(values, expected))
        return min(distances)

    @cached_property
    def comparison(self) -> Comparison:
        """The truth and the floor, for steps that start from the cell's own weights."""
        return self.compare(self.cell, self.source, self.batch)

    def compare(self, cell: Cell, source: Source, batch: Batch, with_floor: bool = True) -> Comparison:
        return Comparison(
            ReferenceSpec.of(cell), source, self.job.device, batch, with_floor, self.num_redraws
        )

    def truth(self, cell: Cell, source: Source) -> ReferenceModel:
        return truth_of(ReferenceSpec.of(cell), source, self.job.device).in_fp64()

    def comparer(self, check: Check, reference: Reference | None = None) -> Comparer:
        self.comparers[check] = Comparer(
            self.cell, reference or self.reference, self.cell.tolerances.get(check), self.batch
        )
        return self.comparers[check]

    @cached_property
    def _routing(self) -> dict[str, tuple[Routing, list[Finding]]]:
        batches = {FORWARD: self.forward_batch, FIRST_STEP: self.batch} if self.traits.moe_layers else {}
        return {
            phase: read_routing(self.cell, self.ranks(phase), batch.num_tokens)
            for phase, batch in batches.items()
            if phase in self.shared.truth and self.has(phase)
        }

    def release_comparison(self) -> None:
        vars(self).pop("comparison", None)

    @cached_property
    def reference(self) -> Reference:
        """The reference to judge this cell against, which is normally the one that cells share.

        If the cell routed tokens to other experts, the truth is recomputed with the cell's routing, and the
        shared floors are kept.
        """
        follow = {phase: routing for phase, (routing, _) in self._routing.items()}
        if self.num_redraws:
            redrawn = self.compare(self.cell, self.source, self.batch).run(follow, self.long_row)
            return replace(redrawn, clip=self.shared.clip)
        if all(same_routing(routing, self.shared.routing(phase)) for phase, routing in follow.items()):
            return self.shared
        comparison = self.compare(self.cell, self.source, self.batch, with_floor=False)
        return Reference(comparison.run(follow, self.long_row).truth, self.shared.floors, self.shared.clip)

    def routing_findings(self, phase: str) -> list[Finding]:
        """Judge the cell's choice of experts in this phase.

        The truth copies the cell's routing, so a check that left these findings out would pass a routing
        fault.
        """
        routing, problems = self._routing.get(phase, ({}, []))
        return [*problems, *regrets(self.cell, self.reference, phase, routing)]
