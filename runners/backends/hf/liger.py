"""Patches a transformers model with Liger's kernels, as Trainer's `use_liger_kernel` does."""

import functools
from typing import Any

import torch
from liger_kernel.transformers import functional, monkey_patch
from torch import Tensor, nn

from runners.errors import UsageError


def apply_liger(model: nn.Module) -> None:
    model_type = model.config.model_type
    if model_type not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise UsageError(f"Liger has no kernels for {model_type}.")
    monkey_patch._apply_liger_kernel_to_instance(model)  # Trainer calls it too
    _return_logits(model)


def _return_logits(model: nn.Module) -> None:
    """The fused loss makes no logits, and `loss` needs each token's. They take no part in the gradient."""
    forward, made = model.forward, _logits_of_fused_losses()

    @functools.wraps(forward)
    def forward_with_logits(*arguments: Any, **options: Any) -> Any:
        output = forward(*arguments, **options)
        if made:
            output.logits = made.pop().unflatten(0, options["labels"].shape)
        return output

    model.forward = forward_with_logits


@functools.cache
def _logits_of_fused_losses() -> list[Tensor]:
    """A list that gets [tokens, vocabulary] at each call of the fused loss, from what that was given."""
    fused, made = functional.liger_fused_linear_cross_entropy, []

    @functools.wraps(fused)
    def recorded(
        hidden: Tensor, weight: Tensor, *rest: Any, softcap: float | None = None, **more: Any
    ) -> Any:
        with torch.no_grad():
            logits = hidden @ weight.t()
            made.append(softcap * torch.tanh(logits / softcap) if softcap else logits)
        return fused(hidden, weight, *rest, softcap=softcap, **more)

    functional.liger_fused_linear_cross_entropy = recorded
    return made
