"""What the watcher needs to know of a script's model, whatever class it is of."""

from collections.abc import Iterator
from typing import Protocol

from torch import nn

from runners.backends.script.steps.stepping import Stepper
from runners.observe.pieces import Piece
from runners.observe.taps import Taps
from runners.trace.records import HeldModel


class TrainedModel(Protocol):
    """One rank's part of the model that a script trains. Every name is the truth's."""

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """Those that an optimizer would update."""

    @property
    def details(self) -> dict[str, str]:
        """The layers and kernels that it has, for `result.json`."""

    def describe(self, stepper: Stepper, autocasts: bool) -> HeldModel:
        """Raises `CannotFollow` unless it is the cell's model."""

    def weights(self, stepper: Stepper) -> Iterator[Piece]: ...

    def masters(self, stepper: Stepper) -> Iterator[Piece]: ...

    def gradients(self, stepper: Stepper) -> Iterator[Piece]: ...

    def merged(self, stepper: Stepper) -> list[Piece]:
        """The weights with its LoRA adapter merged in. Empty if that cannot be done."""


class ModelAdapter(Protocol):
    """Hooks one kind of model, and reports each of its calls to the `PassWatch`."""

    def tap(self, taps: Taps, model: nn.Module) -> None:
        """Has the model's modules report their outputs, under the truth's names."""

    def open(self, model: nn.Module) -> TrainedModel: ...
