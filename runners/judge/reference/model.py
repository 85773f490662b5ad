"""What the judge needs of a truth, whatever class it is made from."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor, nn

from runners.judge.floors.kinks import AtKinks
from runners.judge.reference.losses.recorded_gradient import RecordedGradient
from runners.models.batch import Batch
from runners.observe.sink import Sink

Routing = Mapping[str, Tensor]  # for each router's name, its choices as [tokens, experts]


class ReferenceModel(Protocol):
    """A model that runs each document alone. With a `routing`, its routers make those choices."""

    gradients: dict[str, Tensor]  # of the last backward pass
    recorded: RecordedGradient | None  # if set, the backward pass starts from it, and from no loss
    loss_gain: float  # how far the last loss can move if every token's cross entropy moves by 1

    def weight(self, name: str) -> Tensor: ...

    def set_weights(self, masters: Mapping[str, Tensor]) -> None:
        """Each is first rounded to the dtype in which the cell holds that parameter."""

    def tapped_modules(self) -> list[nn.Module]:
        """Those whose outputs `layers` compares."""

    def forward(self, batch: Batch, sink: Sink, routing: Routing) -> None: ...

    def token_losses(self, batch: Batch, routing: Routing) -> Tensor:
        """Each token's cross entropy, as [tokens]."""

    def initial_losses(self, batch: Batch) -> Tensor:
        """The same under the model that a policy is held close to, which is the one from before training."""

    def backward(
        self,
        batch: Batch,
        sink: Sink,
        routing: Routing,
        kinks: AtKinks | None = None,
        weights: Tensor | None = None,
    ) -> float:
        """Leaves the objective's gradient in `gradients`, and returns its norm.

        `weights` [tokens] are the factors of the tokens' cross entropies, in place of the objective's own.
        """


class Truth(Protocol):
    """Builds one model twice. It shares nothing with the backend but that model's plain forward pass."""

    def in_fp64(self) -> ReferenceModel: ...

    def in_cells_dtype(self) -> ReferenceModel:
        """Its error against the first is the floor."""
