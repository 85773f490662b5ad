"""Reads the recipe that Megatron's options declare."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from runners.backends.megatron.settings.losses import router_bias_rate, scheduled_objective
from runners.backends.megatron.settings.muon import declared_matrices
from runners.backends.rules.file_options import read_options
from runners.base.records import Record
from runners.cell import Cell
from runners.errors import UsageError
from runners.recipe import STEPS_AFTER_RELOAD, CannotFollow, Objective, Recipe

# Options that change the loss or the update in a way that the truth has no model of, if they are set.
_OTHER_LOSSES = "moe_z_loss_coeff moe_router_enable_expert_bias moe_router_bias_update_rate"
_OTHER_UPDATES = """
    decoupled_lr decoupled_min_lr apply_wd_to_qk_layernorm use_precision_aware_optimizer qk_clip
"""
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done: 2 ** (1 - done) - 1,
    "minus_sqrt": lambda done: 1 - math.sqrt(done),
}


class Schedule(Record):
    """Arguments of `OptimizerParamScheduler`. Its steps are optimizer steps here."""

    init_lr: NonNegativeFloat = 0.0
    lr_warmup_steps: NonNegativeInt = 0
    lr_decay_steps: PositiveInt | None = None
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = "constant"
    wsd_decay_steps: PositiveInt | None = None
    lr_wsd_decay_style: Literal["linear", "cosine", "exponential", "minus_sqrt"] = "exponential"

    @property
    def end(self) -> int:
        return self.lr_decay_steps or self.lr_warmup_steps + 1

    def rate(self, step: int, peak: float, least: float) -> float:
        warmup = self.lr_warmup_steps
        if step < warmup:
            return self.init_lr + (peak - self.init_lr) * step / warmup
        if self.lr_decay_style == "constant" or (warmup and step == warmup):
            return peak
        if step > self.end:
            return least
        if self.lr_decay_style == "inverse-square-root":
            return max(least, peak * math.sqrt(max(warmup, 1) / max(step, 1)))
        is_wsd = self.lr_decay_style == "WSD"
        style = self.lr_wsd_decay_style if is_wsd else self.lr_decay_style
        start = self.end - (self.wsd_decay_steps or 0) if is_wsd else warmup
        return least + (peak - least) * _DECAYS[style](max(0, step - start) / (self.end - start))


class _Optimizer(Record):
    optimizer: Literal["adam", "sgd", "muon", "dist_muon"] = "adam"
    lr: NonNegativeFloat
    min_lr: NonNegativeFloat | None = None
    weight_decay: NonNegativeFloat
    adam_beta1: float
    adam_beta2: float
    adam_eps: PositiveFloat
    sgd_momentum: NonNegativeFloat = 0.9
    decoupled_weight_decay: bool = True
    clip_grad: NonNegativeFloat | None = None


def optimizer_settings(recipe: Recipe) -> dict[str, Any]:
    """The recipe under the names of Megatron's `OptimizerConfig`."""
    return {
        "lr": recipe.lr,
        "min_lr": 0.0,
        "weight_decay": recipe.weight_decay,
        "adam_beta1": recipe.betas[0],
        "adam_beta2": recipe.betas[1],
        "adam_eps": recipe.eps,
    }


def read_schedule(options: Mapping[str, Any]) -> Schedule:
    schedule = read_options(Schedule, options)
    style = schedule.lr_decay_style
    used = {
        "init_lr": schedule.lr_warmup_steps > 0,
        "lr_decay_steps": style != "constant",
        "wsd_decay_steps": style == "WSD",
        "lr_wsd_decay_style": style == "WSD",
    }
    for name, is_used in used.items():
        if name in options and not is_used:
            warmup = schedule.lr_warmup_steps
            raise UsageError(f"{name} has no effect with lr_decay_style {style} and {warmup} warm-up steps.")
        if is_used and getattr(schedule, name) is None:
            raise UsageError(f"lr_decay_style {style} needs the option {name}.")
    if schedule.end <= schedule.lr_warmup_steps:
        raise UsageError("lr_decay_steps counts the warm-up too, so it must be above lr_warmup_steps.")
    return schedule


def declared_recipe(cell: Cell) -> Recipe:
    options = cell.backend.options
    declared = read_options(_Optimizer, optimizer_settings(cell.recipe) | options)
    schedule = read_schedule(options)
    if declared.optimizer not in ("adam", "sgd", "muon"):
        raise CannotFollow(f"Megatron's optimizer {declared.optimizer}")
    _refuse_if_set(_OTHER_UPDATES, options)
    adam = "adamw" if declared.decoupled_weight_decay else "adam"
    steps = range(cell.steps + STEPS_AFTER_RELOAD) if schedule != Schedule() else ()
    return cell.recipe.but(
        optimizer="sgd" if declared.optimizer == "sgd" else adam,
        lr=declared.lr,
        weight_decay=declared.weight_decay,
        betas=(declared.adam_beta1, declared.adam_beta2),
        eps=declared.adam_eps,
        momentum=declared.sgd_momentum if declared.optimizer == "sgd" else 0.0,
        matrices=declared_matrices(cell) if declared.optimizer == "muon" else None,
        router_bias_rate=router_bias_rate(cell),
        clip=declared.clip_grad,
        decays_stacked_biases=False,
        rates=tuple(schedule.rate(step, declared.lr, declared.min_lr or 0.0) for step in steps),
    )


def declared_objective(cell: Cell) -> Objective:
    """That of Megatron's layers under another engine's schedule, which has no more than `aux_loss`."""
    objective = scheduled_objective(cell)
    _refuse_if_set("mtp_num_layers", cell.backend.options)
    if cell.model.traits.moe_layers:
        _refuse_if_set(_OTHER_LOSSES, cell.backend.options)
    if objective.routers.row_balancing or objective.routers.global_balancing:
        raise CannotFollow("Megatron's seq_aux_loss or global_aux_loss under another engine's schedule")
    return objective


def _refuse_if_set(names: str, options: Mapping[str, Any]) -> None:
    for name in names.split():
        if options.get(name):
            raise CannotFollow(f"Megatron's {name}")
