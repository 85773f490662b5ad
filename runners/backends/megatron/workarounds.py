"""Patches that each undo one known fault and nothing else, so that a second fault beside it still shows.

One runs only where a backend file or a fault's `workaround` names it.
"""

import functools
from typing import Any

import torch
from megatron.core.fusions import fused_cross_entropy
from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
from torch import Tensor, nn


def keep_mask_under_window(model: nn.Module) -> None:
    """Block what the attention mask blocks, as well as what the sliding window does.

    With a window, `FusedScaleMaskSoftmax` hands its `mask_func` the window's mask in place of the given one.
    """
    for module in model.modules():
        if isinstance(module, FusedScaleMaskSoftmax):
            _apply_given_mask_too(module)


def _apply_given_mask_too(softmax: Any) -> None:
    apply_mask, given = softmax.mask_func, None

    def remember(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal given
        given = args[1] if len(args) > 1 else kwargs.get("mask")

    def apply_both(scores: Tensor, mask: Tensor) -> Tensor:
        return apply_mask(scores, mask if given is None or softmax.window_size is None else mask | given)

    softmax.register_forward_pre_hook(remember, with_kwargs=True)
    softmax.mask_func = apply_both


@functools.cache  # a rank calls it for each of its chunks
def unround_fused_loss_gradient() -> None:
    """Add back what the fused cross entropy loses when it rounds its gradient to bf16.

    `calculate_gradients` works in place, so the gradient from before the rounding is left in `softmax`.
    """
    calculate = fused_cross_entropy.calculate_gradients

    def unrounded(softmax: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        rounded = calculate(softmax, *args, **kwargs)
        return rounded + (softmax - softmax.to(torch.bfloat16))

    fused_cross_entropy.calculate_gradients = unrounded
