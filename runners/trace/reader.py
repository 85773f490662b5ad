"""Reads a run's trace back, with its ranks put together."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from runners.declared.phases import FIRST_STEP, has_ended, step_phase
from runners.generation import Rollout, rollout_file
from runners.jobs.outputs import RankReport, report_file
from runners.models.batch import Batch
from runners.observe.product_counts import Work, work_file
from runners.observe.recording import Recording
from runners.recipe import Recipe
from runners.trace.records import HeldModel, RankStep, RankTrace, trace_file
from runners.trace.replicas import find_replicas, replica_rows
from runners.trace.update_record import Group


@dataclass(frozen=True)
class TracedStep:
    """One optimizer step: what it trained on, and each rank's record of it."""

    batch: Batch
    ranks: tuple[RankStep, ...]

    @property
    def first(self) -> RankStep:
        """The first rank's, which stands for all in the optimizer's settings."""
        return self.ranks[0]

    @property
    def rate(self) -> float:
        return self.first.rate

    @property
    def recipes(self) -> dict[str, Recipe | None] | None:
        """By parameter, its own optimizer's settings. None if the cell's recipe holds for all."""
        if self.first.groups is None:
            return None
        return {name: group.recipe for group in self.groups for name in group.names}

    @property
    def groups(self) -> list[Group]:
        """Those of all ranks, since each stage has an optimizer. The first rank's come last."""
        return [group for rank in reversed(self.ranks) for group in rank.groups or ()]

    @property
    def obstacle(self) -> str | None:
        """What the truth cannot follow in the update."""
        return next(filter(None, (rank.optimizer_obstacle for rank in self.ranks)), None)

    @property
    def forward_doubts(self) -> list[str]:
        return list(dict.fromkeys(doubt for rank in self.ranks for doubt in rank.forward_doubts))

    @property
    def training_doubts(self) -> list[str]:
        return list(dict.fromkeys(doubt for rank in self.ranks for doubt in rank.training_doubts))


class Trace:
    """Tensors stay on disk until they are asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.first = RankTrace.read(trace_file(folder, 0))
        self.layout = self.first.layout
        others = range(1, self.layout.num_ranks)
        self.ranks = [self.first, *(RankTrace.read(trace_file(folder, rank)) for rank in others)]
        self._recordings: dict[str, Recording] = {}
        self._steps: dict[str, TracedStep] = {}
        for ranks in zip(*(rank.steps for rank in self.ranks), strict=False):  # a script may end early
            batch = self.first.given_batch or self._recorded_batch(ranks)
            self._steps[ranks[0].phase] = TracedStep(batch, ranks)

    def _recorded_batch(self, ranks: Sequence[RankStep]) -> Batch:
        rows = []
        for number, members in enumerate(self.replicas):
            rows += replica_rows(number, [ranks[rank].rows for rank in members])
        return Batch(rows=rows)

    @cached_property
    def replicas(self) -> list[list[int]]:
        """Of a script: the ranks that train on each share of the batch."""
        return find_replicas(self.ranks)

    @cached_property
    def model(self) -> HeldModel | None:
        """How a script's ranks together hold the model."""
        parts = [rank.model for rank in self.ranks if rank.model]
        return functools.reduce(HeldModel.with_other_part, parts) if parts else None

    @property
    def shards_weights(self) -> bool:
        """Whether a script was seen to run FSDP or ZeRO-3."""
        return bool(self.model and self.model.zero_stage == 3)

    @property
    def chose_its_tokens(self) -> bool:
        """True of a script. An engine is given its batch."""
        return self.first.given_batch is None

    @property
    def batch(self) -> Batch:
        """That of the forward pass and the first step."""
        return self.first.given_batch or self._steps[FIRST_STEP].batch

    @property
    def obstacle(self) -> str | None:
        """What a script did that the truth cannot follow at all."""
        return next(filter(None, (rank.obstacle for rank in self.ranks)), None)

    @property
    def had_noise(self) -> bool:
        return any(rank.had_noise for rank in self.ranks)

    @property
    def trains_critic(self) -> bool:
        return any(rank.trains_critic for rank in self.ranks)

    @cached_property
    def steps(self) -> list[TracedStep]:
        """Those before any save, in order."""
        phases = itertools.takewhile(self._steps.__contains__, map(step_phase, itertools.count()))
        return [self._steps[phase] for phase in phases]

    def step(self, phase: str) -> TracedStep:
        return self._steps[phase]

    def has(self, phase: str, num_ranks: int | None = None) -> bool:
        """Whether every rank, or each of the first `num_ranks`, has ended this phase."""
        return has_ended(self._folder, phase, num_ranks or self.layout.num_ranks)

    def recording(self, phase: str) -> Recording:
        """The phase's tensors. They stay in memory once they have been read."""
        if phase not in self._recordings:
            self._recordings[phase] = self.open(phase)
        return self._recordings[phase]

    def open(self, phase: str) -> Recording:
        """As `recording`, for tensors that are read only once."""
        return Recording.open(self._folder, phase, self.layout.num_ranks, self._first_tokens(phase))

    def _first_tokens(self, phase: str) -> list[int]:
        """Each rank of a script numbers its own tokens from 0. This gives the number of each one's first."""
        if not self.chose_its_tokens:
            return []
        microbatches = self._steps.get(phase, self.steps[0]).batch.recorded_microbatches()
        replica_of = {rank: number for number, members in enumerate(self.replicas) for rank in members}
        return [
            sum(len(tokens) for (owner, _), tokens in microbatches.items() if owner < replica_of[rank])
            for rank in range(self.layout.num_ranks)
        ]

    def product_counts(self, phase: str) -> list[Work]:
        """Each rank's, if they were counted in this phase."""
        paths = [work_file(self._folder, phase, rank) for rank in range(self.layout.num_ranks)]
        return [Work.read(path) for path in paths if path.exists()] if self.has(phase) else []

    def has_rollout(self, phase: str) -> bool:
        return rollout_file(self._folder, phase).exists()

    def rollout(self, phase: str) -> Rollout:
        return Rollout.read(rollout_file(self._folder, phase))

    @cached_property
    def report(self) -> RankReport | None:
        """The first rank's, unless it died."""
        path = report_file(self._folder, 0)
        return RankReport.read(path) if path.exists() else None
