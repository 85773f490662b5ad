"""Reads the gradients and master weights that one of Megatron's optimizers holds on this rank."""

from typing import Any

from megatron.core.optimizer import DistributedOptimizer
from torch import Tensor, nn

from runners.backends.megatron.internals import owned_range
from runners.observe.pieces import flat_mask

# A tensor of the parameter's shape, and a mask of the elements that this rank holds.
Held = tuple[Tensor, Tensor | None] | None


class OptimizerReader:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.parts = getattr(optimizer, "chained_optimizers", [optimizer])
        self.is_sharded = any(isinstance(part, DistributedOptimizer) for part in self.parts)

    @property
    def loss_scale(self) -> float:
        return float(self._optimizer.get_loss_scale().item())

    def gradient(self, parameter: nn.Parameter) -> Held:
        gradient = getattr(parameter, "main_grad", parameter.grad)
        return None if gradient is None else (gradient.float() / self.loss_scale, self._held(parameter))

    def master(self, parameter: nn.Parameter) -> Held:
        if not parameter.requires_grad:
            return None
        master = getattr(parameter, "main_param", None)
        if master is None:  # an fp32 weight is its own master
            return parameter.detach(), self._held(parameter)
        return self.in_shape_of(parameter, master)

    def in_shape_of(self, parameter: nn.Parameter, values: Tensor) -> Held:
        """`values` lie as the parameter's master does, which the distributed optimizer flattens and cuts."""
        held = self._held(parameter)
        if held is None:
            return values.detach(), None
        return values.new_zeros(parameter.shape).masked_scatter(held, values.detach()), held

    def _held(self, parameter: nn.Parameter) -> Tensor | None:
        return flat_mask(parameter, *owned_range(self._optimizer, parameter)) if self.is_sharded else None
