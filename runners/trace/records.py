"""The record in one rank's trace: all that it did, but for its tensors."""

from pathlib import Path
from typing import Any

from runners.base.records import Record
from runners.cell import Adapter, Cell, Reload
from runners.layout import Layout
from runners.models.batch import IGNORED, Batch, Row
from runners.models.hf.adapters import describe_adapter
from runners.models.training.heads import with_other_head
from runners.models.training.trainable import adapted, named_by, with_parameters
from runners.parameters import Role
from runners.trace.loss_record import LossRecord
from runners.trace.update_record import UpdateRecord


class HeldModel(Record):
    """How the script holds the model."""

    adapter: dict[str, Any] | None = None  # peft's config
    adapter_shapes: dict[str, tuple[int, ...]] = {}
    changed_shapes: dict[str, tuple[int, ...]] = {}  # of a resized embedding and head, or of a new head
    score_head: str | None = None  # the module that gives rewards or classes, in place of the head
    trained: tuple[str, ...]
    in_fp32: tuple[str, ...]
    autocasts: bool
    zero_stage: int
    # The parameters and buffers whose first values the script drew itself. The truth takes those over.
    drawn: tuple[str, ...] = ()

    def with_other_part(self, other: "HeldModel") -> "HeldModel":
        """A pipeline's stages each describe their own parameters."""
        names = ("trained", "in_fp32", "drawn")
        joined = {name: tuple(dict.fromkeys((*getattr(self, name), *getattr(other, name)))) for name in names}
        return self.but(
            adapter_shapes=other.adapter_shapes | self.adapter_shapes,
            changed_shapes=other.changed_shapes | self.changed_shapes,
            **joined,
        )

    def applied_to(self, cell: Cell) -> Cell:
        """What the script freezes is its own declaration, unless the backend file has one."""
        if self.changed_shapes:
            cell = cell.but(model=with_other_head(cell.model, self.changed_shapes, self.score_head))
        known = cell.model.traits.parameters.parameters
        parameters = {name: held for name, held in known.items() if held.role is not Role.ADAPTER}
        for name, shape in self.adapter_shapes.items():
            parameters[name] = known.get(name) or describe_adapter(cell.model, name, shape)
        cell = with_parameters(cell, parameters)
        trained = set(self.trained)
        if cell.backend.frozen:
            expected = trained if self.adapter else set(parameters)
            trained = expected - named_by(cell.backend.frozen, cell.model.traits.parameters)
        cell = adapted(cell, trained, set(self.in_fp32))
        return cell.but(
            model=cell.model.but(adapter=Adapter(config=self.adapter) if self.adapter else None),
            backend=cell.backend.but(autocast=self.autocasts),
        )


class RankStep(LossRecord, UpdateRecord):
    """One optimizer step. An engine does as it is told, so it leaves the fields with defaults as they are."""

    phase: str
    rows: tuple[Row, ...] = ()  # empty if the run was given its batch
    # What may explain a failure of any check, and of one that trains.
    forward_doubts: tuple[str, ...] = ()
    training_doubts: tuple[str, ...] = ()
    has_logits: bool = True
    is_finite: bool = True  # its forward passes were
    skipped_scales: tuple[float, ...] = ()  # the loss scale of each step that was skipped just before this
    num_dropped_nan_passes: int = 0  # forward passes since the last step that were not finite, and not used
    num_dropped_batches: int = 0  # that went forward in training mode, and never backward


class RankTrace(Record):
    layout: Layout
    steps: tuple[RankStep, ...] = ()
    # Of an engine.
    given_batch: Batch | None = None
    long_row: Batch | None = None  # it follows the batch in the forward pass
    reload: Reload | None = None  # how it started from a checkpoint
    updates: tuple[Path, ...] = ()  # what a sampler got after it had generated once
    # Of a script.
    model: HeldModel | None = None
    padding_ids: tuple[int, ...] = ()  # the tokens that it is likely to pad with
    obstacle: str | None = None  # what the truth cannot follow at all
    had_noise: bool = False  # such as dropout, which was turned off
    trains_critic: bool = False  # or any other scoring model, beside the one that is recorded

    @property
    def has_labels(self) -> bool:
        """False of a pipeline's earlier stages."""
        documents = (document for step in self.steps for row in step.rows for document in row.documents)
        return any(label != IGNORED for document in documents for label in document.labels)


def trace_file(folder: Path, rank: int) -> Path:
    return folder / f"trace{rank}.json"
