"""A DeepSpeed engine around a module, and access to its gradients and weights."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import deepspeed
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad
from torch import Tensor, nn

from runners.backends.deepspeed import internals
from runners.backends.deepspeed.config import engine_config, reject_unread_options
from runners.backends.protocol import Setup
from runners.models.optimizer import make_optimizer
from runners.observe.pieces import Kind, Piece
from runners.observe.sink import Sink

# A Reader returns a tensor for a parameter (its weight or gradient) and a mask of the elements that this rank
# holds, where None means all. It returns None if the parameter has no such tensor.
Reader = Callable[[nn.Parameter], tuple[Tensor, Tensor | None] | None]
_TAG = "matrix"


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
        reject_unread_options(setup, config)
        self._pieces = pieces
        self._sink = Sink(())
        self._loss_scale = 1.0
        self._fp32_norm: Tensor | None = None
        internals.before_each_update(self.engine, self._report_gradients)
        internals.watch_fp32_norm(lambda norm: setattr(self, "_fp32_norm", norm))

    def step(self, sink: Sink, train: Callable[[], Tensor]) -> None:
        """`train` runs the engine through one update, and returns the batch's loss."""
        self._sink = sink
        if self.engine.fp16_enabled():
            self._loss_scale = internals.loss_scale(self.engine)
        sink.loss(train())
        norm = self.engine.get_global_grad_norm() if self._fp32_norm is None else self._fp32_norm
        if norm is not None:  # with clipping off, DeepSpeed may compute none
            sink.grad_norm(
                float(norm) / (self._loss_scale if internals.keeps_scaled_norm(self.engine) else 1)
            )

    def _report_gradients(self) -> None:
        if self._sink.wants(Kind.GRAD):
            self._sink.gradients(self._pieces(self._read_gradient))

    def _read_gradient(self, parameter: nn.Parameter) -> tuple[Tensor, Tensor | None] | None:
        if (gradient := safe_get_full_grad(parameter)) is None:
            return None
        held = internals.owned_elements(parameter, gradient) if self.engine.zero_optimization() else None
        return gradient.float() / self._loss_scale, held

    def weights(self, master: bool) -> Iterable[Piece]:
        plain_masters = internals.unpartitioned_masters(self.engine) if master else {}

        def read(parameter: nn.Parameter) -> tuple[Tensor, Tensor | None]:
            if master and (whole := safe_get_full_fp32_param(parameter)) is not None:
                return whole, internals.owned_elements(parameter, whole)
            if internals.is_stage3(parameter):
                whole = internals.stage3_weight(parameter)
                return whole, internals.owned_elements(parameter, whole)
            return plain_masters.get(parameter, parameter).detach(), None

        return self._pieces(read)

    def save(self, folder: Path) -> None:
        self.engine.save_checkpoint(str(folder), _TAG)

    def load(self, folder: Path, module_only: bool) -> None:
        loaded, _ = self.engine.load_checkpoint(str(folder), _TAG, load_module_only=module_only)
        if not loaded:
            raise RuntimeError(f"DeepSpeed found no checkpoint in {folder}")


def _optimizer_arguments(setup: Setup, module: nn.Module) -> dict[str, Any]:
    # DeepSpeed silently prefers an optimizer that it is handed to the one in its config.
    if "optimizer" in setup.options or not (setup.trains or "scheduler" in setup.options):
        return {}
    # A factory is called after AutoTP has replaced the parameters.
    return {"optimizer": lambda _: make_optimizer(module.parameters(), setup.cell.recipe)}
