"""Notices a model that rounds its own activations to a coarse grid, as fake quantisation does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ROUNDINGS = (torch.round, Tensor.round, Tensor.round_)


class WatchRounding(TorchFunctionMode):
    """Watches a forward pass. A tensor counts as an activation if `num_tokens` divides its size."""

    def __init__(self, num_tokens: int) -> None:
        super().__init__()
        self._num_tokens = num_tokens
        self.has_rounded = False

    def __torch_function__(self, function: Callable, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.is_floating_point() and result.numel():
            is_rounding = function in _ROUNDINGS or result.element_size() == 1  # a cast to fp8
            self.has_rounded |= is_rounding and result.numel() % self._num_tokens == 0
        return result
