"""What the settings of a script's Trainer declare about its loss, which no tensor shows."""

from collections.abc import Callable
from typing import Any

from transformers import Trainer

from runners.backends.script.wrapping import around


class TrainerSettings:
    def __init__(self) -> None:
        self.balancing_coefficient: float | None = None  # TRL's, in place of that of the model's config

        @around("train", Trainer)
        def read_settings(
            original: Callable[..., Any], trainer: Trainer, *arguments: Any, **options: Any
        ) -> Any:
            self.balancing_coefficient = getattr(trainer, "router_aux_loss_coef", None)
            return original(trainer, *arguments, **options)
