"""What one rank saw of the clip and the optimizer in one step."""

from runners.base.records import Record
from runners.recipe import Recipe


class Group(Record):
    """Parameters that an optimizer treats alike."""

    names: tuple[str, ...]
    rate: float  # of this one step
    recipe: Recipe | None  # None: the truth has no rule for this optimizer


class OtherOptimizer(Record):
    """One for which the truth has no rule, so that it is compared with its own class."""

    class_name: str
    names: tuple[str, ...]  # of its parameters
    blueprint: str  # pickled, in base64


class Clip(Record):
    """A clip that a script asked torch for."""

    names: tuple[str, ...]
    threshold: float
    norm_type: float | None  # None: by value
    outside_norm: float = 0.0  # of the gradients in it that are not the model's


class UpdateRecord(Record):
    """An engine does as it is told, so it gives only the rate and the clip."""

    rate: float  # the highest learning rate of any group
    clip: float  # the threshold of the usual clip, by the 2-norm of the whole gradient
    groups: tuple[Group, ...] | None = None  # None: the cell's recipe holds for every parameter
    other_optimizers: tuple[OtherOptimizer, ...] = ()
    loaded_steps: dict[str, int] = {}  # by parameter, how many its optimizer had taken before the first
    needs_masters: bool = False  # its optimizer would round small updates of a 16-bit weight away
    applied_clip_factor: float | None = None  # the share of the gradient that was seen to reach the optimizer
    other_clips: tuple[Clip, ...] = ()  # in place of the usual one, or beside one by hand, in their order
    is_clipped_by_hand: bool = False  # its own code changed the gradients, and not by a count
    has_idle_hand_clip: bool = False  # its own clip ran on some gradient, and left it as it was
    is_scaled_twice: bool = False  # a gradient got a factor that is no count, and then another
    follows_late_clip: bool = False  # its own code clipped the last step's gradients after that step
    has_outsiders: bool = False  # its optimizers also step parameters that are not the model's
    rescaled: float | None = None  # the one factor that its own code put on all gradients before the clip
    optimizer_obstacle: str | None = None  # what the truth cannot follow in the update
    loss_scale: float = 1.0


def state_name(parameter: str, key: str) -> str:
    """The name under which a part of the optimizer's state is recorded."""
    return f"{parameter}/{key}"
