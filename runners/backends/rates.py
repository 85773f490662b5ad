"""Multiplies the learning rate of each of torch's optimizers while it steps. No schedule notices that."""

from collections.abc import Mapping
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from runners.errors import UsageError


class RateFactor:
    def __init__(self, factor: float) -> None:
        self._factor, self._has_multiplied = factor, False
        self._depth = 0  # of optimizer steps within one another
        self._own_rates: list[tuple[dict[str, Any], Any]] = []  # the groups that are multiplied right now
        if factor != 1:
            register_optimizer_step_pre_hook(self._multiply)
            register_optimizer_step_post_hook(self._restore)

    def rate(self, group: Mapping[str, Any]) -> float:
        """The rate that this group steps with, whether its step has begun or not."""
        is_multiplied = any(group is other for other, _ in self._own_rates)
        return float(group.get("lr") or 0.0) * (1 if is_multiplied else self._factor)

    def require_use(self) -> None:
        if self._factor != 1 and not self._has_multiplied:
            raise UsageError("no optimizer of torch's took a step, so its rate could not be raised")

    def _multiply(self, optimizer: Any, *_: Any) -> None:
        self._depth += 1
        for group in optimizer.param_groups if self._depth == 1 else ():
            if group.get("lr") is not None:
                self._own_rates.append((group, group["lr"]))
                group["lr"] = group["lr"] * self._factor
                self._has_multiplied = True

    def _restore(self, *_: Any) -> None:
        self._depth -= 1
        while self._own_rates and not self._depth:
            group, rate = self._own_rates.pop()
            group["lr"] = rate
