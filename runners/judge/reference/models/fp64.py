"""Keeps Hugging Face's own forward pass in fp64, without changing its code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


class StayInFloat64(TorchFunctionMode):
    """Turns every cast to fp32 into a cast to fp64.

    Hugging Face models cast to fp32 for norms, softmax and RoPE. If the truth did too, it would share that
    rounding with the floor, and an engine that rounds differently would fail unfairly.
    """

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function is Tensor.float:
            return args[0].double()
        widened = {name: _widen(value) for name, value in kwargs.items()} if kwargs else {}
        if function is torch.full and isinstance(args[-1] if args else None, float):
            widened.setdefault("dtype", torch.float64)  # fp64's lowest value, as a mask, overflows fp32
        return function(*map(_widen, args), **widened)


def _widen(value: Any) -> Any:
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value
