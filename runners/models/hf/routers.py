"""Reads and steers the routers of Hugging Face's experts, without changing their code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def logits_and_counts(output: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """A router's logits, and how often each token goes to each expert. Both are [tokens, experts]."""
    if len(output) == 2:  # Llama 4 gives every expert a weight, which is 0 if it was not chosen
        weights, logits = output
        return logits, (weights > 0).long()
    logits, _, chosen, *_ = output
    return logits, nn.functional.one_hot(chosen, logits.shape[-1]).sum(-2)


class FollowRouting(TorchFunctionMode):
    """Makes `topk` inside a router return the experts that another run chose, with this run's scores."""

    def __init__(self, router: nn.Module, num_experts: int) -> None:
        super().__init__()
        self._num_experts = num_experts
        self.counts: Tensor | None = None  # [tokens, experts]; None lets the router choose
        # What the last call chose its experts by, and its groups of experts if it has any.
        self.scores: Tensor | None = None
        self.group_scores: Tensor | None = None
        self._unmasked: Tensor | None = None
        router.register_forward_pre_hook(self._enter)
        router.register_forward_hook(self._leave, always_call=True)

    def _enter(self, *_hook_arguments: Any) -> None:
        self.scores = self.group_scores = self._unmasked = None
        self.__enter__()

    def _leave(self, *_hook_arguments: Any) -> None:
        self.__exit__(None, None, None)

    def __torch_function__(self, function: Callable, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is Tensor.masked_fill and self.group_scores is not None:
            self._unmasked = args[0]  # the router now rules out the other groups' experts
        if function not in (torch.topk, Tensor.topk) or args[0].ndim != 2:
            return result
        if args[0].shape[1] != self._num_experts:
            self.group_scores = args[0].detach()
            return result
        scores = args[0] if self._unmasked is None else self._unmasked
        self.scores = scores.detach()
        if self.counts is None:
            return result
        chosen = self.counts.to(scores.device).topk(result.indices.shape[-1]).indices
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))
