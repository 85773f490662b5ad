"""Muon's update: the momentum, made nearly orthogonal by Newton-Schulz iterations."""

import math

import torch
from torch import Tensor

from runners.recipe import Recipe


def muon_step(master: Tensor, gradient: Tensor, momentum: Tensor, recipe: Recipe, decay: float) -> None:
    """Changes `master` and `momentum` in place. Below fp64 it iterates in bf16, as torch's Muon does."""
    assert recipe.muon
    momentum.mul_(recipe.momentum).add_(gradient, alpha=1 - recipe.momentum)
    direction = recipe.momentum * momentum + (1 - recipe.momentum) * gradient if recipe.nesterov else momentum
    if master.dtype != torch.float64:
        direction = direction.bfloat16()
    num_rows, num_columns = master.shape
    # The Gram matrix is that of the shorter side.
    wide = direction.T if num_rows > num_columns else direction
    wide = wide / wide.norm().clamp(min=recipe.eps)
    linear, cubic, quintic = recipe.muon.coefficients
    for _ in range(recipe.muon.num_iterations):
        gram = wide @ wide.T
        wide = linear * wide + (cubic * gram + quintic * (gram @ gram)) @ wide
    gain = math.sqrt(max(1, num_rows / num_columns))
    if recipe.muon.matches_adamw:
        gain = 0.2 * math.sqrt(max(num_rows, num_columns))
    master.mul_(1 - recipe.lr * decay).sub_(
        wide.T if num_rows > num_columns else wide, alpha=recipe.lr * gain
    )
