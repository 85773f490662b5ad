"""Stands in for the package of that name. It says when it runs, and like the real one it refuses fp64."""

import torch
import torch.nn.functional as F


def causal_conv1d_fn(x, weight, bias=None, activation=None):
    print("stand-in kernel: causal_conv1d")
    if x.dtype == torch.float64:
        raise RuntimeError("causal_conv1d takes no fp64")
    convolved = F.conv1d(F.pad(x, (weight.shape[-1] - 1, 0)), weight[:, None], bias, groups=len(weight))
    return F.silu(convolved) if activation else convolved
