"""The recipe as a torch optimizer."""

from collections.abc import Iterable

import torch

from runners.recipe import Recipe


def make_optimizer(parameters: Iterable[torch.Tensor], recipe: Recipe) -> torch.optim.Optimizer:
    tensors = list(parameters)
    vector_decay = recipe.weight_decay if recipe.decays_vectors else 0.0
    groups = [
        {"params": [tensor for tensor in tensors if tensor.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [tensor for tensor in tensors if tensor.ndim <= 1], "weight_decay": vector_decay},
    ]
    used = [group for group in groups if group["params"]]
    # The `foreach` kernels raise on a list that mixes plain tensors and DTensors.
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(used, recipe.lr, recipe.momentum, nesterov=recipe.nesterov, foreach=False)
    adam = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
    return adam(used, lr=recipe.lr, betas=recipe.betas, eps=recipe.eps, foreach=False)
