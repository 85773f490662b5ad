"""The workaround for trainers that add up each microbatch's mean loss under label smoothing."""

from collections.abc import Callable
from typing import Any

from transformers import Trainer

from runners.backends.script.wrapping import around
from runners.models.batch import IGNORED


def divide_by_labels_of_step() -> None:
    """Weighs each microbatch's smoothed loss by its share of the step's labels."""

    @around("training_step", Trainer)
    def weigh(
        original: Callable[..., Any], trainer: Any, model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> Any:
        smoother = trainer.label_smoother
        if smoother and num_items_in_batch is not None:
            share = (inputs["labels"][:, 1:] != IGNORED).sum() / num_items_in_batch
            trainer.label_smoother = lambda *given, **options: share * smoother(*given, **options)
        try:
            return original(trainer, model, inputs, num_items_in_batch)
        finally:
            trainer.label_smoother = smoother
