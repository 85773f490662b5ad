"""Patches that undo Axolotl's known faults. Call them before it builds its trainer."""

from collections.abc import Callable
from typing import Any

from runners.backends.script.wrapping import around
from runners.base.imports import after_import


def average_over_tokens() -> None:
    """Has the Trainer divide each microbatch's summed loss by the step's labels on all ranks."""

    @after_import("axolotl.core.trainers.base")
    def patch(trainers: Any) -> None:
        @around("__init__", trainers.AxolotlTrainer)
        def count_labels(original: Callable[..., None], trainer: Any, *rest: Any, **more: Any) -> None:
            original(trainer, *rest, **more)
            trainer.model_accepts_loss_kwargs = trainer.args.average_tokens_across_devices = True
