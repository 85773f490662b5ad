"""What one rank saw of the clip and the optimizer in one step."""

from runners.base.records import Record
from runners.recipe import Recipe


class Group(Record):
    """Parameters that an optimizer treats alike."""

    names: tuple[str, ...]
    rate: float  # of this one step
    recipe: Recipe | None  # None: the truth has no model of this optimizer


class UpdateRecord(Record):
    """An engine does as it is told, so it gives only the rate and the clip."""

    rate: float  # the highest learning rate of any group
    clip: float  # the threshold
    groups: tuple[Group, ...] | None = None  # None: the cell's recipe holds for every parameter
    needs_masters: bool = False  # its optimizer would round small updates of a 16-bit weight away
    applied_clip_factor: float | None = None  # the share of the gradient that was seen to reach the optimizer
    rescaled: float | None = None  # the one factor that the script's own code put on all gradients
    is_clamped: bool = False  # its own code clipped them by value
    # What the truth cannot follow in the update.
    clip_obstacle: str | None = None
    optimizer_obstacle: str | None = None
    loss_scale: float = 1.0
