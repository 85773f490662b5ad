"""What one rank of a script says that it did, so that the truth can do the same afterwards."""

from pathlib import Path
from typing import Any, Literal

import torch

from runners.base.records import Record
from runners.cell import Adapter, Cell
from runners.models.batch import Row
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
        parameters = {name: each for name, each in known.items() if each.role is not Role.ADAPTER}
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


class RecordedStep(Record):
    rows: tuple[Row, ...]
    # What may explain a failure of any check, and of one that trains.
    forward_doubts: tuple[str, ...]
    training_doubts: tuple[str, ...]
    needs_masters: bool  # its optimizer would round small updates of a 16-bit weight away
    has_logits: bool
    is_finite: bool  # its forward passes were
    balancing_coefficient: float
    labels_padding: bool
    loss_shape: LossShape
    has_whole_gradient: bool  # all of the loss's gradient was recorded, at the logits
    groups: tuple[Group, ...]
    clip: float | None  # the threshold that the script asked for
    kept: float | None  # the share of the gradient that reached the optimizer, if that was seen
    rescaled: float | None  # the factor that the script's own code put on all gradients, if it was one factor
    is_clamped: bool  # its own code clipped them by value
    # What the truth cannot follow in the update.
    clip_obstacle: str | None
    optimizer_obstacle: str | None
    loss_scale: float
    skipped_scales: tuple[float, ...]  # the loss scale of each step that was skipped just before this one
    num_dropped_nan_passes: (
        int  # forward passes since the step before that were not finite, and not trained on
    )
    num_dropped_batches: int  # that went forward in training mode, and never backward


class Transcript(Record):
    model: HeldModel | None = None
    steps: tuple[RecordedStep, ...] = ()
    padding_ids: tuple[int, ...] = ()  # the tokens that a script is likely to pad with
    obstacle: str | None = None  # what the truth cannot follow at all
    had_noise: bool = False  # such as dropout, which was turned off


def transcript_file(folder: Path, rank: int) -> Path:
    return folder / f"transcript{rank}.json"
