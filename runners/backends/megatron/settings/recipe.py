"""Reads the objective and the recipe that Megatron's options declare."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from runners.backends.rules.file_options import read_options
from runners.base.records import Record
from runners.base.schema import as_list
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


class _Loss(Record):
    calculate_per_token_loss: bool = True
    moe_router_load_balancing_type: str | list[str] = "aux_loss"
    moe_aux_loss_coeff: NonNegativeFloat | list[NonNegativeFloat] = 0.0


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
    if declared.optimizer not in ("adam", "sgd"):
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
        clip=declared.clip_grad,
        decays_stacked_biases=False,
        rates=tuple(schedule.rate(step, declared.lr, declared.min_lr or 0.0) for step in steps),
    )


def declared_objective(cell: Cell) -> Objective:
    options = cell.backend.options
    asked_coefficient = cell.model.traits.balancing_coefficient
    declared = read_options(_Loss, options)
    objective = Objective(loss_mean="tokens" if declared.calculate_per_token_loss else "microbatches")
    _refuse_if_set("mtp_num_layers", options)
    if not cell.model.traits.moe_layers:
        return objective
    _refuse_if_set(_OTHER_LOSSES, options)
    kinds = as_list(declared.moe_router_load_balancing_type)
    coefficients = declared.moe_aux_loss_coeff
    coefficients = coefficients if isinstance(coefficients, list) else [coefficients] * len(kinds)
    by_kind = dict(zip(kinds, coefficients, strict=False))
    for kind, coefficient in by_kind.items():
        if kind in ("seq_aux_loss", "global_aux_loss") and (coefficient or asked_coefficient):
            raise CannotFollow(f"Megatron's {kind}")
    # A loss that the model asks for counts even if the options turn it off, so that dropping it fails.
    if coefficient := by_kind.get("aux_loss") or asked_coefficient:
        return objective.but(balancing_loss="per_layer", balancing_coefficient=coefficient)
    return objective


def _refuse_if_set(names: str, options: Mapping[str, Any]) -> None:
    for name in names.split():
        if options.get(name):
            raise CannotFollow(f"Megatron's {name}")
