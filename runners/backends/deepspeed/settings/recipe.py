"""Reads the recipe that DeepSpeed's `optimizer`, `scheduler` and `gradient_clipping` declare."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from runners.backends.rules.file_options import read_options
from runners.base.dotted import value_at
from runners.base.records import Record
from runners.base.schema import validate
from runners.cell import Cell
from runners.errors import unknown
from runners.recipe import STEPS_AFTER_RELOAD, CannotFollow, Recipe

# DeepSpeed matches its own names in any case, and looks any other up in `torch.optim`.
_OWN_OPTIMIZERS = "adam adamw adagrad lamb lion muadam muadamw muon musgd onebitadam onebitlamb zerooneadam"
_TORCH_OPTIMIZERS = "SGD ASGD Adadelta Adafactor Adamax LBFGS NAdam RAdam RMSprop Rprop SparseAdam"
_OTHER_SCHEDULERS = """
    LRRangeTest OneCycle ConstantLR CosineAnnealingLR CosineAnnealingWarmRestarts CyclicLR ExponentialLR
    LinearLR MultiStepLR OneCycleLR PolynomialLR StepLR
"""
_STATE_IN_16_BITS = {
    "bf16": ("bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states"),
    "fp16": ("fp16.fp16_master_weights_and_grads",),
}
_SHORTEST_WARMUP = 2  # DeepSpeed lengthens a shorter one


class _Section(Record):
    type: str
    params: dict[str, Any] = {}
    legacy_fusion: bool = False


class _Declared(Record):
    optimizer: _Section | None = None
    scheduler: _Section | None = None
    gradient_clipping: NonNegativeFloat | None = None


class _Adam(Record):
    lr: NonNegativeFloat = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat | None = None
    adam_w_mode: bool = True
    torch_adam: bool = False
    # The truth follows only the defaults of these three.
    bias_correction: bool = True
    amsgrad: bool = False
    fp32_optimizer_states: bool = True
    # These choose a kernel, and leave the arithmetic as it is.
    foreach: bool | None = None
    fused: bool | None = None
    set_grad_none: bool = True


class _Sgd(Record):
    lr: NonNegativeFloat = 1e-3
    momentum: NonNegativeFloat = 0.0
    weight_decay: NonNegativeFloat = 0.0
    nesterov: bool = False
    dampening: float = 0.0
    foreach: bool | None = None
    fused: bool | None = None


class _Warmup(Record):
    warmup_num_steps: PositiveInt = 1000
    warmup_type: Literal["log", "linear"] = "log"
    last_batch_iteration: int = -1

    @property
    def length(self) -> int:
        return max(2, self.warmup_num_steps)

    def share_of_peak(self, iteration: int) -> float:
        if iteration >= self.length:
            return 1.0
        return math.log(iteration + 1, self.length) if self.warmup_type == "log" else iteration / self.length

    def rate(self, iteration: int, lr: float) -> float:
        raise NotImplementedError


class _WarmupLR(_Warmup):
    warmup_min_lr: NonNegativeFloat = 0.0
    warmup_max_lr: NonNegativeFloat | None = None

    def rate(self, iteration: int, lr: float) -> float:
        peak = lr if self.warmup_max_lr is None else self.warmup_max_lr
        share = 0.0 if iteration < 0 else self.share_of_peak(iteration)
        return self.warmup_min_lr + share * (peak - self.warmup_min_lr)


class _WarmupDecayLR(_WarmupLR):
    total_num_steps: PositiveInt
    warmup_max_lr: NonNegativeFloat | None = 1e-3

    def share_of_peak(self, iteration: int) -> float:
        if iteration < self.length:
            return super().share_of_peak(iteration)
        return max(0.0, (self.total_num_steps - iteration) / max(1, self.total_num_steps - self.length))


class _WarmupCosineLR(_Warmup):
    total_num_steps: PositiveInt
    warmup_min_ratio: NonNegativeFloat = 0.0
    cos_min_ratio: NonNegativeFloat = 1e-4

    def rate(self, iteration: int, lr: float) -> float:
        if iteration < 0:
            return 0.0
        if iteration < self.length:
            return lr * (self.warmup_min_ratio + (1 - self.warmup_min_ratio) * self.share_of_peak(iteration))
        progress = min(1.0, (iteration + 1 - self.length) / max(1, self.total_num_steps - self.length))
        share = (1 + math.cos(math.pi * progress)) / 2
        return lr * (self.cos_min_ratio + (1 - self.cos_min_ratio) * share)


_SCHEDULERS: dict[str, type[_Warmup]] = {
    "WarmupLR": _WarmupLR,
    "WarmupDecayLR": _WarmupDecayLR,
    "WarmupCosineLR": _WarmupCosineLR,
}


def declared_recipe(cell: Cell) -> Recipe:
    declared = read_options(_Declared, filled_options(cell))
    # The scheduler is read first, so that a mistake in it is refused even beside an optimizer with no model.
    schedule = _read_scheduler(declared.scheduler) if declared.scheduler else None
    recipe = cell.recipe.but(clip=declared.gradient_clipping)
    if declared.optimizer:
        recipe = recipe.but(decays_vectors=True, **_read_optimizer(declared.optimizer))
    for path in _STATE_IN_16_BITS.get(cell.dtype.name, ()):
        if value_at(cell.backend.options, path):
            raise CannotFollow(f"DeepSpeed's {path}")
    if not declared.scheduler:
        return recipe
    if not schedule:
        raise CannotFollow(f"DeepSpeed's scheduler {declared.scheduler.type}")
    # DeepSpeed advances its scheduler after each step, so the first step has the rate of iteration -1.
    iterations = (schedule.last_batch_iteration + step for step in range(cell.steps + STEPS_AFTER_RELOAD))
    return recipe.but(rates=tuple(schedule.rate(iteration, recipe.lr) for iteration in iterations))


def _read_scheduler(section: _Section) -> _Warmup | None:
    if section.type in _OTHER_SCHEDULERS.split():
        return None
    if section.type not in _SCHEDULERS:
        raise unknown("scheduler.type", section.type, [*_SCHEDULERS, *_OTHER_SCHEDULERS.split()])
    return validate(_SCHEDULERS[section.type], section.params, "scheduler.params")


def _read_optimizer(section: _Section) -> dict[str, Any]:
    if section.type == "SGD":
        sgd = validate(_Sgd, section.params, "optimizer.params")
        _require_defaults(sgd, "dampening")
        return {"optimizer": "sgd", **sgd.model_dump(include={"lr", "momentum", "weight_decay", "nesterov"})}
    name = section.type.lower()
    if name in ("adam", "adamw"):
        adam = validate(_Adam, section.params, "optimizer.params")
        _require_defaults(adam, "bias_correction", "amsgrad", "fp32_optimizer_states")
        is_decoupled = name == "adamw" or adam.adam_w_mode
        # torch's AdamW decays by default, and DeepSpeed's own Adams do not.
        usual_decay = 0.01 if adam.torch_adam and is_decoupled else 0.0
        return {
            "optimizer": "adamw" if is_decoupled else "adam",
            "weight_decay": usual_decay if adam.weight_decay is None else adam.weight_decay,
            **adam.model_dump(include={"lr", "betas", "eps"}),
        }
    if name in _OWN_OPTIMIZERS.split() or section.type in _TORCH_OPTIMIZERS.split():
        raise CannotFollow(f"DeepSpeed's optimizer {section.type}")
    raise unknown("optimizer.type", section.type, f"{_OWN_OPTIMIZERS} {_TORCH_OPTIMIZERS}".split())


def _require_defaults(params: Record, *names: str) -> None:
    for name in names:
        if (value := getattr(params, name)) != type(params).model_fields[name].default:
            raise CannotFollow(f"the optimizer's {name}={value}")


def filled_options(cell: Cell) -> dict[str, Any]:
    """The options with `auto` filled in from the cell's recipe. A recipe read from them gives them again."""
    recipe = cell.recipe
    options = dict(cell.backend.options)
    if options.get("gradient_clipping") == "auto":
        del options["gradient_clipping"]
    ours = recipe.model_dump(mode="json", include={"lr", "betas", "eps", "weight_decay", "momentum"})
    peak = _fill(options, "optimizer", ours).get("lr", recipe.lr)
    # A warm-up from 0 gives DeepSpeed's first two steps the rate 0, so a shorter cell would test no update.
    start = 0.0 if cell.steps > _SHORTEST_WARMUP else 1.0
    schedule = {
        "warmup_min_lr": peak if start else 0.0,
        "warmup_min_ratio": start,
        "warmup_max_lr": peak,
        "warmup_num_steps": _SHORTEST_WARMUP,
    }
    warmup = _fill(options, "scheduler", schedule).get("warmup_num_steps")
    length = cell.steps + STEPS_AFTER_RELOAD + (warmup if isinstance(warmup, int) else 0)
    _fill(options, "scheduler", {"total_num_steps": length})
    return options


def _fill(options: dict[str, Any], name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces the section, and returns its `params`. One of the wrong shape is refused later."""
    section = options.get(name)
    if not (isinstance(section, dict) and isinstance(section.get("params"), dict)):
        return {}
    params = {
        key: values.get(key, value) if value == "auto" else value for key, value in section["params"].items()
    }
    options[name] = section | {"params": params}
    return params
