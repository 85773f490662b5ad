"""A DeepSpeed engine around a module, and access to its gradients and weights."""

from collections.abc import Callable, Iterable
from typing import Any

import deepspeed
from torch import Tensor, nn

from runners.backends.deepspeed import internals
from runners.backends.deepspeed.drivers.reading import EngineReader, Reader
from runners.backends.deepspeed.options.config import engine_config, engine_options, reject_unread
from runners.backends.protocol import Setup
from runners.errors import UsageError
from runners.models.training.optimizer import make_optimizer
from runners.observe.pieces import Kind, Piece
from runners.observe.sink import Sink


class Runtime:
    def __init__(
        self,
        setup: Setup,
        module: nn.Module,
        microbatch_size: int,
        pieces: Callable[[Reader], Iterable[Piece]],
        mpu: Any = None,
        **sections: Any,
    ) -> None:
        config = engine_config(setup, microbatch_size, sections, isinstance(module, deepspeed.PipelineModule))
        self.engine, *_ = deepspeed.initialize(
            model=module, config=config, mpu=mpu, **_optimizer_arguments(setup, module)
        )
        reject_unread(engine_options(setup), config)
        self._pieces = pieces
        self._sink = Sink(())
        self._reader = EngineReader(self.engine)
        internals.around_each_update(self.engine, self._update)

    def step(self, sink: Sink, train: Callable[[], Tensor]) -> None:
        """`train` runs the engine through one update, and returns the batch's loss."""
        self._sink = sink
        self._reader.note_loss_scale()
        sink.loss(train())
        if (norm := self._reader.norm()) is not None:
            sink.grad_norm(norm)

    def _update(self, update: Callable[[], None]) -> None:
        if self._sink.wants(Kind.GRAD):
            self._sink.gradients(self._pieces(self._reader.gradient))
        update()

    def weights(self, master: bool) -> Iterable[Piece]:
        return self._pieces(self._reader.weight_reader(master))


def _optimizer_arguments(setup: Setup, module: nn.Module) -> dict[str, Any]:
    # DeepSpeed silently prefers an optimizer that it is handed to the one in its config.
    if "optimizer" in setup.options or not (setup.trains or "scheduler" in setup.options):
        return {}
    if not _trained(module):
        raise UsageError(
            "`frozen` leaves a stage of DeepSpeed's pipeline with nothing to train. Use fewer stages."
        )
    # A factory is called after AutoTP has replaced the parameters.
    return {"optimizer": lambda _: make_optimizer(_trained(module), setup.cell.recipe)}


def _trained(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
