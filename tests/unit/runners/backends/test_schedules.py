"""The rates that the truth follows are those of the engines' own schedulers."""

from types import SimpleNamespace

import pytest
import torch

from runners.backends.deepspeed.settings.recipe import declared_recipe
from runners.backends.megatron.settings.recipe import read_schedule
from runners.recipe import Recipe

RECIPE = Recipe(lr=0.1, eps=0.01, betas=(0.9, 0.95), weight_decay=0, clip_fraction=1)


def rates_of(optimizer, advance, count):
    rates = []
    for _ in range(count):
        rates.append(optimizer.param_groups[0]["lr"])
        advance()
    return rates


@pytest.mark.parametrize("warmup_type", ["log", "linear"])
@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("WarmupLR", {"warmup_min_lr": 0.01, "warmup_max_lr": 0.3}),
        ("WarmupDecayLR", {"total_num_steps": 9}),
        ("WarmupCosineLR", {"total_num_steps": 11, "warmup_min_ratio": 0.2}),
    ],
)
def test_deepspeed(kind, params, warmup_type):
    from deepspeed.runtime import lr_schedules

    params = {**params, "warmup_num_steps": 4, "warmup_type": warmup_type}
    backend = SimpleNamespace(options={"scheduler": {"type": kind, "params": params}})
    cell = SimpleNamespace(backend=backend, recipe=RECIPE, steps=10, dtype=SimpleNamespace(name="fp32"))
    rates = declared_recipe(cell).rates
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=RECIPE.lr)
    scheduler = getattr(lr_schedules, kind)(optimizer, **params)
    assert list(rates) == pytest.approx(rates_of(optimizer, scheduler.step, len(rates)))


@pytest.mark.parametrize("warmup", [{}, {"lr_warmup_steps": 3, "init_lr": 0.02}])
@pytest.mark.parametrize(
    "decay",
    [
        *({"lr_decay_style": style} for style in ("linear", "cosine", "inverse-square-root")),
        *(
            {"lr_decay_style": "WSD", "wsd_decay_steps": 4, "lr_wsd_decay_style": style}
            for style in ("linear", "cosine", "exponential", "minus_sqrt")
        ),
    ],
)
def test_megatron(decay, warmup):
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    schedule = read_schedule({"lr_decay_steps": 9, **decay, **warmup})
    optimizer = torch.optim.SGD([torch.zeros(1)])
    fixed = {"start_wd": 0, "end_wd": 0, "wd_incr_steps": 1, "wd_incr_style": "constant"}
    scheduler = OptimizerParamScheduler(optimizer, max_lr=0.1, min_lr=0.01, **fixed, **schedule.model_dump())
    expected = rates_of(optimizer, lambda: scheduler.step(1), 12)
    assert [schedule.rate(step, 0.1, 0.01) for step in range(12)] == pytest.approx(expected)
