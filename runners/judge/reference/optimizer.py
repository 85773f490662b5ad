"""Works out what the declared optimizer makes of a run's own gradients, one step after another."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from runners.cell import Cell
from runners.judge.floors.distances import FP32_ROUNDING, LEAST_SIZE, at_least
from runners.observe import spill
from runners.recipe import NO_CLIP, Muon, Recipe


class _Optimizers:
    """The update rules, a few rows at a time if they allow. Between steps they hold only their moments."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._moments: dict[str, list[Tensor]] = {}
        self._num_steps = Counter[str]()
        self.keeps_moments = True  # off for a last step, which leaves them as they are

    def copy(self) -> "_Optimizers":
        other = _Optimizers(self._dtype)
        other.keeps_moments = self.keeps_moments
        other._moments = {
            name: list(map(spill.keep, moments)) if self.keeps_moments else moments
            for name, moments in self._moments.items()
        }
        other._num_steps = self._num_steps.copy()
        return other

    def load(self, name: str, moments: Sequence[Tensor], num_steps: int) -> None:
        self._moments[name] = [spill.keep(moment, self._dtype) for moment in moments]
        self._num_steps[name] = num_steps

    def update(self, name: str, before: Tensor, gradient: Callable[[Any], Tensor], recipe: Recipe) -> Tensor:
        """`gradient` gives the rows that it is asked for."""
        if name not in self._moments:
            self._moments[name] = [
                spill.zeros(before.shape, self._dtype) for _ in range(2 if _is_adam(recipe) else 1)
            ]
        update = spill.empty(before.shape, torch.float64)
        for rows in [...] if recipe.muon else spill.parts(before.shape):
            master = before[rows].to(self._dtype, copy=True)
            moments = [
                moment[rows].to(self._dtype, copy=not self.keeps_moments) for moment in self._moments[name]
            ]
            self._step(name, master, gradient(rows).to(self._dtype), moments, recipe)
            update[rows].copy_(master).sub_(before[rows])
        self._num_steps[name] += 1
        return update

    def _step(self, name: str, master: Tensor, grad: Tensor, moments: list[Tensor], recipe: Recipe) -> None:
        decay = recipe.decay_of(name, master.ndim)
        lists = [[tensor] for tensor in (master, grad, *moments)]
        options = {"lr": recipe.lr, "weight_decay": decay, "foreach": False, "maximize": False}
        if recipe.muon:
            _muon_step(master, grad, moments[0], recipe, decay)
        elif recipe.optimizer == "sgd":
            sgd(*lists, momentum=recipe.momentum, dampening=0, nesterov=recipe.nesterov, **options)
        else:
            beta1, beta2 = recipe.betas
            options |= {"beta1": beta1, "beta2": beta2, "eps": recipe.eps, "amsgrad": False}
            num_earlier = torch.tensor(float(self._num_steps[name]))
            adam(*lists, [], [num_earlier], decoupled_weight_decay=recipe.optimizer == "adamw", **options)


def _muon_step(master: Tensor, gradient: Tensor, momentum: Tensor, recipe: Recipe, decay: float) -> None:
    """Newton-Schulz iterations, in place, on a matrix or on each expert's. Below fp64, most run in bf16."""
    muon = recipe.muon
    assert muon
    momentum.mul_(recipe.momentum).add_(gradient, alpha=1 - recipe.momentum)
    direction = recipe.momentum * momentum + (1 - recipe.momentum) * gradient if recipe.nesterov else momentum
    if master.dtype != torch.float64 and muon.iterates_in_bf16:
        direction = direction.bfloat16()
    num_rows, num_columns = master.shape[-2:]
    # The Gram matrix is that of the shorter side.
    wide = direction.mT if num_rows > num_columns else direction
    wide = wide / wide.norm(dim=(-2, -1), keepdim=True).clamp(min=recipe.eps)
    in_turn = itertools.cycle([muon.coefficients, *muon.later_coefficients])
    for linear, cubic, quintic in itertools.islice(in_turn, muon.num_iterations):
        gram = wide @ wide.mT
        wide = linear * wide + (cubic * gram + quintic * (gram @ gram)) @ wide
    rate = recipe.lr * _muon_gain(muon, num_rows, num_columns)
    master.mul_(1 - recipe.lr * decay).sub_(wide.mT if num_rows > num_columns else wide, alpha=rate)


def _muon_gain(muon: Muon, num_rows: int, num_columns: int) -> float:
    squares = {
        "shape_scaling": max(1, num_rows / num_columns),
        "spectral": max(num_rows, num_columns),
        "unit_rms_norm": num_rows / num_columns,
    }
    if muon.matches_adamw:
        return 0.2 * math.sqrt(squares["spectral"])
    return muon.gain_factor * math.sqrt(squares[muon.gain])


def _is_adam(recipe: Recipe) -> bool:
    return recipe.optimizer in ("adam", "adamw")


@dataclass(frozen=True)
class Prediction:
    update: Tensor  # in fp64
    rounded: Tensor  # the same update in fp32, from a gradient with the dtype's noise

    @cached_property
    def norm(self) -> float:
        return self.update.norm().item()

    def size(self, before: Tensor) -> float:
        """The divisor of its error. Where no update is due, as at a rate of 0, the weight's norm serves."""
        return max(self.norm or before.norm().item(), LEAST_SIZE)


class Replay:
    def __init__(self, cell: Cell) -> None:
        self._cell, self._dtype = cell, getattr(torch, cell.dtype.torch_name)
        self._exact, self._rounded = (_Optimizers(dtype) for dtype in (torch.float64, torch.float32))

    def load(self, name: str, state: Mapping[str, Tensor], num_steps: int) -> None:
        """Starts from an optimizer's own state, under torch's keys."""
        if moments := [state[key] for key in ("exp_avg", "exp_avg_sq", "momentum_buffer") if key in state]:
            self._exact.load(name, moments, num_steps)
            self._rounded.load(name, moments, num_steps)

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

        def with_noise(rows: Any) -> Tensor:
            return self._round(gradient[rows]) if noisy is None else noisy[rows].double()

        return Prediction(
            self._exact.update(name, before, lambda rows: gradient[rows].double() * factor, recipe),
            self._rounded.update(name, before, lambda rows: with_noise(rows) * factor, recipe),
        )

    def predict_stacked(
        self, before: Mapping[str, Tensor], gradients: Mapping[str, Tensor], factor: float, recipe: Recipe
    ) -> dict[str, Prediction]:
        """For the parameters in `before`, whose rows make up one matrix."""
        weights, gradient = torch.cat(list(before.values())), torch.cat([gradients[name] for name in before])
        whole = self.predict(" ".join(before), weights, gradient, factor, recipe)
        sizes = [len(rows) for rows in before.values()]
        parts = map(Prediction, whole.update.split(sizes), whole.rounded.split(sizes))
        return dict(zip(before, parts, strict=True))

    def stop_keeping_state(self) -> None:
        """Before the last step. A copy then costs nothing."""
        self._exact.keeps_moments = self._rounded.keeps_moments = False

    def copy(self) -> "Replay":
        other = Replay(self._cell)
        other._exact, other._rounded = self._exact.copy(), self._rounded.copy()
        return other

    def _round(self, gradient: Tensor) -> Tensor:
        scale, largest = self._cell.dtype.loss_scale, torch.finfo(self._dtype).max
        if scale == 1 and self._dtype != torch.float16:
            return gradient.to(self._dtype).double()
        scaled = gradient.double() * scale
        # A gradient that was accumulated in fp32 may be beyond fp16's range.
        return scaled.to(self._dtype).double().where(scaled.abs() < largest, scaled) / scale


def update_floor(recipe: Recipe, before: Tensor, prediction: Prediction, least: float) -> float:
    """The error of the rounded update, or what fp32 costs any correct optimizer if that is more."""
    if not prediction.norm:
        return FP32_ROUNDING
    size = prediction.size(before)
    of_master = FP32_ROUNDING * before.norm().item() / size
    # A kernel that is given the betas in fp32 gets 1 - beta only this accurately.
    of_betas = FP32_ROUNDING / (1 - max(recipe.betas)) if _is_adam(recipe) else 0.0
    measured = spill.each_part(torch.dist, prediction.rounded, prediction.update).norm().item() / size
    return at_least(measured, max(least, of_master, of_betas))


def clip_factor(clip: float, norm: float) -> float:
    # With no clip the norm is not judged, so an infinite one must not excuse a step that was skipped.
    return 1.0 if clip >= NO_CLIP else min(1.0, clip / (norm + 1e-6))


def total_norm(gradients: Mapping[str, Tensor]) -> float:
    return math.hypot(*map(spill.exact_norm, gradients.values()))
