"""Reads the weights, masters, gradients and gradient norm of a running DeepSpeed engine."""

from collections.abc import Callable, Mapping
from typing import Any

import deepspeed
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad, safe_get_full_optimizer_state
from torch import Tensor, nn

from runners.backends.deepspeed import internals
from runners.models.hf.adapters import merged_parameters
from runners.observe.pieces import Piece

# A tensor for a parameter (its weight or gradient) and a mask of the elements that this rank holds, where
# None means all. It is None if the parameter has no such tensor.
Held = tuple[Tensor, Tensor | None] | None
Reader = Callable[[nn.Parameter], Held]


class EngineReader:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.loss_scale = 1.0
        self._fp32_norm: Tensor | None = None
        internals.relink_round_robin(engine)
        internals.watch_fp32_norm(lambda norm: setattr(self, "_fp32_norm", norm))

    def note_loss_scale(self) -> None:
        """Call this before the update, which may change a dynamic scale."""
        if self._engine.fp16_enabled():
            self.loss_scale = internals.loss_scale(self._engine)

    def gradient(self, parameter: nn.Parameter) -> Held:
        if not parameter.requires_grad or (gradient := safe_get_full_grad(parameter)) is None:
            return None
        held = internals.owned_elements(parameter, gradient) if self._engine.zero_optimization() else None
        return gradient.float() / self.loss_scale, held

    def state(self, parameter: nn.Parameter, key: str) -> Held:
        """One of the optimizer's moments. All ranks must call this together."""
        if (own := self._engine.basic_optimizer.state.get(parameter)) is not None:
            return own[key], None
        internals.link_loaded_state(self._engine)
        if (whole := safe_get_full_optimizer_state(parameter, key)) is None:
            return None
        return whole, internals.owned_elements(parameter, whole)

    def norm(self) -> float | None:
        """That of the last update. With clipping off, DeepSpeed may compute none."""
        norm = self._engine.get_global_grad_norm() if self._fp32_norm is None else self._fp32_norm
        if norm is None:
            return None
        return float(norm) / (self.loss_scale if internals.keeps_scaled_norm(self._engine) else 1)

    def weight_reader(self, master: bool) -> Reader:
        plain_masters = internals.unpartitioned_masters(self._engine) if master else {}

        def read(parameter: nn.Parameter) -> Held:
            if master and not parameter.requires_grad:
                return None
            if master and (whole := safe_get_full_fp32_param(parameter)) is not None:
                return whole, internals.owned_elements(parameter, whole)
            if internals.is_stage3(parameter):
                whole = internals.stage3_weight(parameter)
                return whole, internals.owned_elements(parameter, whole)
            return plain_masters.get(parameter, parameter).detach(), None

        return read


def merged_pieces(wrapper: nn.Module, first_names: Mapping[str, str]) -> list[Piece]:
    """Merge peft's adapter into the model. All ranks must call this together."""
    with deepspeed.zero.GatheredParameters(list(wrapper.parameters()), modifier_rank=0):
        merged = merged_parameters(wrapper, first_names)
        return [Piece(name, parameter.detach().clone()) for name, parameter in merged.items()]
