"""Fills in `auto` in DeepSpeed's optimizer, scheduler and clip, with the cell's own recipe."""

from collections.abc import Mapping
from typing import Any

from runners.cell import Cell
from runners.recipe import STEPS_AFTER_RELOAD

_SHORTEST_WARMUP = 2  # DeepSpeed lengthens a shorter one


def filled_options(cell: Cell) -> dict[str, Any]:
    """The options with `auto` filled in. A recipe that planning read from them must give them again."""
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
