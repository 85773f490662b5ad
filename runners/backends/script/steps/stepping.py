"""What the recorder needs to know of one optimizer step, whichever engine takes it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from runners.observe.pieces import Piece


@dataclass(frozen=True)
class ClipCall:
    """One call of torch's functions."""

    owners: list[Tensor]  # of the gradients
    found_gradients: bool
    threshold: float
    norm_type: float | None = None  # None: by value
    norm: float | None = None


@dataclass
class Clipping:
    threshold: float | None = None  # the one that the script asked for
    norm: float | None = None  # as the script's clip computed it, after the last backward pass
    applied_factor: float | None = None  # the share of the gradient that was seen to reach the optimizer
    rescaled: float | None = None  # the factor that the script's own code put on all gradients
    changed_by_hand: set[Tensor] = field(default_factory=set)  # by its own code, and not by a count
    scalings: Counter[Tensor] = field(default_factory=Counter)  # how often each got a factor that is no count
    has_idle_hand_clip: bool = False  # its own clip ran on some gradient, and left it as it was
    is_late: bool = False  # its own code clipped gradients that the optimizer had already used
    follows_late_clip: bool = False
    is_early: bool = False  # a clip came between two backward passes
    is_empty: bool = False  # the optimizer found no gradient
    unclipped: dict[Tensor, Tensor] = field(default_factory=dict)  # by parameter, or by master
    calls: list[ClipCall] = field(default_factory=list)
    earlier_calls: list[ClipCall] = field(default_factory=list)  # from before the last backward pass
    # The model's parameter behind each tensor that had a gradient when its optimizer stepped.
    stepped: dict[Tensor, Tensor] = field(default_factory=dict)
    norms: dict[Tensor, tuple[float, float]] = field(default_factory=dict)  # local; before the clip and after
    has_outsiders: bool = False  # an optimizer also stepped tensors that are not the model's

    @property
    def used(self) -> set[Tensor]:
        """The parameters and masters whose gradients an optimizer has taken."""
        return {*self.stepped, *self.stepped.values()}

    @property
    def is_by_hand(self) -> bool:
        return not self.changed_by_hand.isdisjoint(self.used)


class Stepper(Protocol):
    """Reads one engine. Each method is given a parameter of the model, and yields what this rank holds."""

    zero_stage: int | None  # None: it shows from how the weights lie
    loss_scale: float

    def weight(self, name: str, parameter: Any) -> Iterator[Piece]: ...

    def master(self, name: str, parameter: Any) -> Iterator[Piece]: ...

    def gradient(self, name: str, parameter: Any) -> Iterator[Piece]:
        """After every reduction and before the clip."""

    def groups(self, parameters: Sequence[Any]) -> list[tuple[Any, dict[str, Any], list[Any]]]:
        """Each parameter group that is about to step: its optimizer, its settings and its parameters."""


@dataclass(frozen=True)
class StateTensor:
    """An optimizer's state that has a value for each element of its parameter."""

    pieces: Callable[[str], Iterator[Piece]]  # given the parameter's name
    dtype: Any
    is_distributed: bool = False  # the optimizer holds it as a DTensor


@runtime_checkable
class ReadsState(Protocol):
    """A `Stepper` that can tell what its optimizer has loaded."""

    def state(self, parameter: Any) -> Mapping[str, Any]:
        """By the optimizer's own keys. Empty for a parameter that the optimizer does not hold."""


@runtime_checkable
class ReadsClipped(Protocol):
    """A `Stepper` whose optimizer gets its gradients after the clip."""

    def clipped(self, name: str, parameter: Any) -> Iterator[Piece]:
        """Nothing, if no clip came near this gradient."""


class Listener(Protocol):
    def before_update(self, stepper: Stepper) -> bool:
        """Returns whether it is a step of the watched model."""

    def after_update(self, stepper: Stepper, clipping: Clipping, weights_are_updated: bool) -> None:
        """Until `weights_are_updated`, only the master weights are the new ones."""

    def skip_update(self, loss_scale: float) -> None:
        """The gradient overflowed, so the engine drops it."""
