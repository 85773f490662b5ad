"""The recipe as a torch optimizer."""

from collections.abc import Iterable

import torch

from runners.cell import Recipe


def make_adamw(parameters: Iterable[torch.Tensor], recipe: Recipe) -> torch.optim.AdamW:
    tensors = list(parameters)
    groups = [
        {"params": [tensor for tensor in tensors if tensor.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [tensor for tensor in tensors if tensor.ndim == 1], "weight_decay": 0.0},
    ]
    used = [group for group in groups if group["params"]]
    # AdamW's `foreach` kernels raise on a list that mixes plain tensors and DTensors.
    return torch.optim.AdamW(used, lr=recipe.lr, betas=recipe.betas, eps=recipe.eps, foreach=False)
