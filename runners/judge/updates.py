"""Works out what the declared optimizer makes of a run's own gradients, one step after another."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from runners.cell import Cell
from runners.judge.distances import LEAST_SIZE, at_least
from runners.models.optimizer import make_optimizer
from runners.recipe import NO_CLIP, Recipe

_FP32_ROUNDING = torch.finfo(torch.float32).eps / 4


class _Optimizers:
    """One optimizer for each parameter. Between steps they hold their moments, and no weights."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._by_name: dict[str, torch.optim.Optimizer] = {}

    def update(self, name: str, before: Tensor, gradient: Tensor, recipe: Recipe) -> Tensor:
        if name not in self._by_name:
            self._by_name[name] = make_optimizer([before.to(self._dtype, copy=True)], recipe)
        (group,) = (optimizer := self._by_name[name]).param_groups
        (master,) = group["params"]
        master.data, master.grad = before.to(self._dtype, copy=True), gradient.to(self._dtype)
        is_vector = before.ndim <= 1 or (name.endswith("bias") and not recipe.decays_stacked_biases)
        decay = 0.0 if is_vector and not recipe.decays_vectors else recipe.weight_decay
        # A schedule may change more than the rate, as `OneCycleLR` does the momentum.
        group.update(
            lr=recipe.lr, weight_decay=decay, betas=recipe.betas, eps=recipe.eps, momentum=recipe.momentum
        )
        optimizer.step()
        update = master.double() - before
        master.grad, master.data = None, master.new_empty(0)
        return update


@dataclass(frozen=True)
class Prediction:
    update: Tensor  # in fp64
    rounded: Tensor  # the same update in fp32, from a gradient with the dtype's noise


class Replay:
    def __init__(self, cell: Cell) -> None:
        self._cell, self._dtype = cell, getattr(torch, cell.dtype.torch_name)
        self._exact, self._rounded = (_Optimizers(each) for each in (torch.float64, torch.float32))

    def predict(
        self,
        name: str,
        before: Tensor,
        gradient: Tensor,
        factor: float,
        recipe: Recipe,
        noisy: Tensor | None = None,
    ) -> Prediction:
        """`factor` is what the clip multiplies by. By default, `noisy` is the gradient cast to the dtype."""
        if noisy is None:
            noisy = self._round(gradient)
        return Prediction(
            self._exact.update(name, before, gradient * factor, recipe),
            self._rounded.update(name, before, noisy * factor, recipe),
        )

    def _round(self, gradient: Tensor) -> Tensor:
        scale, largest = self._cell.dtype.loss_scale, torch.finfo(self._dtype).max
        scaled = gradient * scale
        # A gradient that was accumulated in fp32 may be beyond fp16's range.
        return scaled.to(self._dtype).double().where(scaled.abs() < largest, scaled) / scale


def update_size(update: Tensor, before: Tensor) -> float:
    """The divisor of an update's error. Where none is due, as at a rate of 0, the weight's norm serves."""
    return max(update.norm().item() or before.norm().item(), LEAST_SIZE)


def update_floor(recipe: Recipe, before: Tensor, prediction: Prediction, least: float) -> float:
    """The error of the rounded update, or what fp32 costs any correct optimizer if that is more."""
    if not prediction.update.any():
        return _FP32_ROUNDING
    size = update_size(prediction.update, before)
    of_master = _FP32_ROUNDING * before.norm().item() / size
    # A kernel that is given the betas in fp32 gets 1 - beta only this accurately.
    of_betas = 0.0 if recipe.optimizer == "sgd" else _FP32_ROUNDING / (1 - max(recipe.betas))
    measured = (prediction.rounded - prediction.update).norm().item() / size
    return at_least(measured, max(least, of_master, of_betas))


def clip_factor(clip: float, norm: float) -> float:
    # With no clip the norm is not judged, so an infinite one must not excuse a step that was skipped.
    return 1.0 if clip >= NO_CLIP else min(1.0, clip / (norm + 1e-6))


def total_norm(gradients: Mapping[str, Tensor]) -> float:
    return math.hypot(
        *(torch.linalg.vector_norm(each, dtype=torch.float64).item() for each in gradients.values())
    )
