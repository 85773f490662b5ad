"""Patches that each undo one known fault of a stack that is built on transformers."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from transformers import AttentionInterface, Trainer
from transformers.integrations.flash_attention import flash_attention_forward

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


def allow_attention_without_sinks() -> None:
    """transformers 5.6.0 casts a model's attention sinks, though most models have none."""
    no_sinks = SimpleNamespace(to=lambda _dtype: None)

    def attend(*arguments: Any, s_aux: Any = None, **options: Any) -> Any:
        sinks: Any = no_sinks if s_aux is None else s_aux
        return flash_attention_forward(*arguments, **options | {"s_aux": sinks})

    AttentionInterface.register("flash_attention_2", attend)
