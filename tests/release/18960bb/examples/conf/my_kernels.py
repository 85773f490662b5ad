"""A kernel of one's own, and the patch that installs it."""

from functools import partial

import torch
from torch import Tensor, nn


def rms_norm(norm: nn.RMSNorm, hidden: Tensor) -> Tensor:
    wide = hidden.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps) * norm.weight).to(
        hidden.dtype
    )


def swap_norms(chunk: nn.Module) -> None:
    for module in chunk.modules():
        if isinstance(module, nn.RMSNorm):
            module.forward = partial(rms_norm, module)
