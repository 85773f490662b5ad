"""Steers Hugging Face's own forward pass in the reference, without changing its code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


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
        return function(*map(_widen, args), **widened)


def _widen(value: Any) -> Any:
    return torch.float64 if value is torch.float32 else value


class FollowRouting(TorchFunctionMode):
    """Inside a router, `topk` returns the experts that another run chose, with this run's scores."""

    def __init__(self, router: nn.Module, num_experts: int) -> None:
        super().__init__()
        self._num_experts = num_experts
        self.scores: Tensor | None = None  # what the last call chose by
        self.counts: Tensor | None = None  # [tokens, experts]; None lets the router choose
        router.register_forward_pre_hook(self._enter)
        router.register_forward_hook(self._leave, always_call=True)

    def _enter(self, *_hook_arguments: Any) -> None:
        self.__enter__()

    def _leave(self, *_hook_arguments: Any) -> None:
        self.__exit__(None, None, None)

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk) or args[0].shape[1:] != (self._num_experts,):
            return result
        self.scores = args[0].detach()
        if self.counts is None:
            return result
        chosen = self.counts.to(args[0].device).topk(result.indices.shape[-1]).indices
        return torch.return_types.topk((args[0].gather(-1, chosen), chosen))
