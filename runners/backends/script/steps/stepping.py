"""What the recorder needs to know of one optimizer step, whichever engine takes it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from runners.observe.pieces import Piece


@dataclass
class Clipping:
    threshold: float | None = None  # the one that the script asked for
    norm: float | None = None  # as the script's clip computed it, after the last backward pass
    applied_factor: float | None = None  # the share of the gradient that was seen to reach the optimizer
    obstacle: str | None = None  # a way of clipping that the truth cannot follow
    rescaled: float | None = None  # the factor that the script's own code put on all gradients
    is_clamped: bool = False  # its own code clipped them by value
    is_early: bool = False  # a clip came between two backward passes
    is_empty: bool = False  # the optimizer found no gradient
    unclipped: dict[Tensor, Tensor] = field(default_factory=dict)  # by parameter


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


class Listener(Protocol):
    def before_update(self, stepper: Stepper) -> bool:
        """Returns whether it is a step of the watched model."""

    def after_update(self, stepper: Stepper, clipping: Clipping, weights_are_updated: bool) -> None:
        """Until `weights_are_updated`, only the master weights are the new ones."""

    def skip_update(self, loss_scale: float) -> None:
        """The gradient overflowed, so the engine drops it."""
