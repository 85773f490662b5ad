"""The floor of `dtype=fp8`: linear layers whose factors are rounded to fp8, forward and backward.

It is the coarsest of the usual recipes: one scale for each tensor, from its largest value; e4m3 for inputs
and weights, and e5m2 for gradients. It shares no code with torchao, and needs no fp8 kernel.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runners.models.training.fp8_layers import fp8_matrices
from runners.observe.fp8_errors import rounded
from runners.parameters import ParameterSet

_FOR_VALUES, _FOR_GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
_HEADROOM = ContextVar("headroom", default=1.0)  # the top of fp8's range, over a tensor's largest value


def round_products(model: nn.Module, parameters: ParameterSet) -> None:
    for name in fp8_matrices(parameters):
        layer = model.get_submodule(name.removesuffix(".weight"))
        layer = getattr(layer, "base_layer", layer)  # under an adapter
        # A class with a forward pass of its own may do more than multiply.
        if type(layer).forward is nn.Linear.forward or type(layer).__name__ == "Conv1D":
            layer.forward = partial(_linear, layer)


@contextmanager
def with_headroom(factor: float) -> Iterator[None]:
    """Scales as a recipe with other maxima would. Unless `factor` is a power of two, all roundings change."""
    token = _HEADROOM.set(factor)
    try:
        yield
    finally:
        _HEADROOM.reset(token)


def _linear(layer: nn.Module, inputs: Tensor) -> Tensor:
    device = inputs.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype
    weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
    outputs = _Product.apply(inputs.to(dtype), weight)
    return outputs if layer.bias is None else outputs + layer.bias.to(dtype)


class _Product(torch.autograd.Function):
    """Inputs [..., in] times a weight [out, in], summed in fp32."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.in_fp8 = in_fp8 = partial(rounded, headroom=_HEADROOM.get())
        with torch.autocast(inputs.device.type, enabled=False):
            return (in_fp8(inputs, _FOR_VALUES) @ in_fp8(weight, _FOR_VALUES).T).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        inputs, weight = ctx.saved_tensors
        coarse = ctx.in_fp8(gradient, _FOR_GRADIENTS)
        of_inputs = coarse @ ctx.in_fp8(weight, _FOR_VALUES)
        of_weight = coarse.flatten(0, -2).T @ ctx.in_fp8(inputs, _FOR_VALUES).flatten(0, -2)
        return of_inputs.to(inputs.dtype), of_weight.to(inputs.dtype).to(weight.dtype)
