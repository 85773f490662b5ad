"""The record in one rank's trace: all that it did, but for its tensors."""

from pathlib import Path
from typing import Any, Literal

import torch

from runners.base.records import Record
from runners.cell import Adapter, Cell, Reload
from runners.layout import Layout
from runners.models.batch import Batch, Row
from runners.models.hf.adapters import describe_adapter
from runners.models.training.trainable import adapted, named_by, with_parameters
from runners.parameters import Role
from runners.recipe import Recipe


class HeldModel(Record):
    """How the script holds the model."""

    adapter: dict[str, Any] | None  # peft's config
    adapter_shapes: dict[str, tuple[int, ...]]
    trained: tuple[str, ...]
    in_fp32: tuple[str, ...]
    autocasts: bool
    zero_stage: int

    def applied_to(self, cell: Cell) -> Cell:
        """What the script freezes is its own declaration, unless the backend file has one."""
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


class Group(Record):
    """Parameters that an optimizer treats alike."""

    names: tuple[str, ...]
    rate: float  # of this one step
    recipe: Recipe | None  # None: the truth has no model of this optimizer


# What the gradient at the logits shows of a loss. `weighted` is a sum of the tokens' cross entropies, each
# with a factor. `unseen` is a loss that the script computes past the logits, as a fused kernel does.
LossShape = Literal["weighted", "other", "unseen"]


def loss_tolerance(dtype: torch.dtype) -> float:
    """The share by which rounding can take a loss, or its gradient at the logits, from its formula."""
    return max(2e-5, 2 * torch.finfo(dtype).eps)


class RankStep(Record):
    """One optimizer step. An engine does as it is told, so it leaves the later fields as they are."""

    phase: str
    rate: float  # the highest learning rate of any group
    clip: float  # the threshold
    rows: tuple[Row, ...] = ()  # empty if the run was given its batch
    groups: tuple[Group, ...] | None = None  # None: the cell's recipe holds for every parameter
    # What may explain a failure of any check, and of one that trains.
    forward_doubts: tuple[str, ...] = ()
    training_doubts: tuple[str, ...] = ()
    needs_masters: bool = False  # its optimizer would round small updates of a 16-bit weight away
    has_logits: bool = True
    is_finite: bool = True  # its forward passes were
    balancing_coefficient: float = 0.0
    labels_padding: bool = False
    loss_shape: LossShape = "weighted"
    has_whole_gradient: bool = False  # all of the loss's gradient was recorded, at the logits
    applied_clip_factor: float | None = None  # the share of the gradient that was seen to reach the optimizer
    rescaled: float | None = None  # the one factor that the script's own code put on all gradients
    is_clamped: bool = False  # its own code clipped them by value
    # What the truth cannot follow in the update.
    clip_obstacle: str | None = None
    optimizer_obstacle: str | None = None
    loss_scale: float = 1.0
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
    update: Path | None = None  # the checkpoint that it got after it had generated once
    # Of a script.
    model: HeldModel | None = None
    padding_ids: tuple[int, ...] = ()  # the tokens that it is likely to pad with
    obstacle: str | None = None  # what the truth cannot follow at all
    had_noise: bool = False  # such as dropout, which was turned off


def trace_file(folder: Path, rank: int) -> Path:
    return folder / f"trace{rank}.json"
