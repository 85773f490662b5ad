"""Gives a loss that is written by hand the fp32 that autocast gives it on CUDA.

On a CPU autocast widens only the ready-made losses, so a script that is right on GPUs would get a 16-bit one.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from runners.backends.hooks.cuda_on_cpu import keep_scriptable


@functools.cache
def autocast_losses_as_cuda_does() -> None:
    for name in ("log_softmax", "logsumexp"):
        for owner in (torch, torch.Tensor):  # torch.nn.functional calls the method
            setattr(owner, name, _in_fp32(getattr(owner, name)))


def _in_fp32(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def widened(input: torch.Tensor, *rest: Any, **more: Any) -> Any:
        is_cast = torch.is_autocast_enabled("cpu") and input.dtype.itemsize == 2
        return function(input.float() if is_cast else input, *rest, **more)

    keep_scriptable(function, widened)
    return widened
