"""Raises the rate and the weight decay of torch's optimizers while they step, so that no schedule notices."""

from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from runners.errors import UsageError
from runners.recipe import Recipe

Group = dict[str, Any]


class RaisedRates:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._has_raised = recipe, False
        self._is_on = recipe.rate_factor != 1 or recipe.decay_factor != 1 or recipe.levels_rates
        self._depth = 0  # of optimizer steps within one another
        self._latest_rates: dict[int, float] = {}  # as the engine set them, by the id of their group
        # The groups that are raised now, with their own values.
        self._replaced: list[tuple[Group, Group]] = []
        if self._is_on:
            register_optimizer_step_pre_hook(self._raise)
            register_optimizer_step_post_hook(self._restore)

    def settings(self, optimizer: Any, group: Group) -> Group:
        """Those that this group steps with, whether its step has begun or not."""
        if self._replaced or not self._is_on:
            return group
        return group | self._raised(optimizer, group)

    def require_use(self) -> None:
        if self._is_on and not self._has_raised:
            raise UsageError("no optimizer of torch's took a step, so its rate could not be raised")

    def _raised(self, optimizer: Any, group: Group) -> Group:
        self._latest_rates |= {id(other): float(other.get("lr") or 0.0) for other in optimizer.param_groups}
        factors = {"lr": self._recipe.rate_factor, "weight_decay": self._recipe.decay_factor}
        if self._recipe.levels_rates and group.get("lr"):
            factors["lr"] *= max(self._latest_rates.values()) / float(group["lr"])
        return {key: factor * group[key] for key, factor in factors.items() if group.get(key) is not None}

    def _raise(self, optimizer: Any, *_: Any) -> None:
        if is_container(optimizer):
            return
        self._depth += 1
        if self._depth > 1:
            return
        for group, raised in [(group, self._raised(optimizer, group)) for group in optimizer.param_groups]:
            self._replaced.append((group, {key: group[key] for key in raised}))
            group.update(raised)
            self._has_raised = True

    def _restore(self, optimizer: Any, *_: Any) -> None:
        if is_container(optimizer):
            return
        self._depth -= 1
        while self._replaced and not self._depth:
            group, own = self._replaced.pop()
            group.update(own)


def is_container(optimizer: Any) -> bool:
    """It has no settings of its own, and only steps a list of others, as torchtitan's does."""
    inner = getattr(optimizer, "optimizers", None)
    holds_others = isinstance(inner, list) and all(isinstance(one, torch.optim.Optimizer) for one in inner)
    return holds_others and not optimizer.defaults
