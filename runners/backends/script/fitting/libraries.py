"""Fits what a script sets in its own code, at the libraries that it hands those settings to."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from transformers import Trainer, TrainingArguments

from runners.backends.script.fitting.data import fit_datasets
from runners.backends.script.fitting.settings import Settings
from runners.backends.script.hosting.host import Host
from runners.backends.script.wrapping import around
from runners.base.imports import after_import
from runners.declared.runs import RELOAD
from runners.notes import not_tested


def fit_libraries(host: Host, settings: Settings) -> None:
    if not host.fit:
        return

    # Its defaults are on no command line.
    @around("parse_known_args", argparse.ArgumentParser)
    def fit_defaults(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        parsed, unknown = original(*arguments, **options)
        settings.in_object(parsed)
        return parsed, unknown

    @around("__post_init__", TrainingArguments)
    def fit_trainer(original: Callable[..., None], arguments: TrainingArguments) -> None:
        settings.in_object(arguments)
        original(arguments)

    # Its own checkpoints are of the full model, and its output folder is a new one.
    @around("train", Trainer)
    def start_afresh(
        original: Callable[..., Any],
        trainer: Trainer,
        resume_from_checkpoint: Any = None,
        *rest: Any,
        **more: Any,
    ) -> Any:
        if resume_from_checkpoint and host.job.run != RELOAD:
            host.note(not_tested(f"{host.job.cell.backend.name} would resume a run, and began a new one."))
            resume_from_checkpoint = None
        return original(trainer, resume_from_checkpoint, *rest, **more)

    @around("__init__", Accelerator)
    def fit_accelerator(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
        _fit_keywords(settings, options, "mixed_precision", "gradient_accumulation_steps")
        original(*arguments, **options)

    @around("__init__", torch.autocast)
    def fit_autocast(
        original: Callable[..., None],
        context: Any,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        *rest: Any,
        **more: Any,
    ) -> None:
        if host.is_on_cpu and device_type == "cuda":  # torch would turn it off, and the run would be in fp32
            device_type, dtype = "cpu", dtype or torch.float16
        original(context, device_type, dtype, enabled and not host.asks_for_fp32, *rest, **more)

    @after_import("deepspeed")
    def fit_deepspeed(deepspeed: Any) -> None:
        @around("initialize", deepspeed)
        def fit_config(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            _fit_keywords(settings, options, "config", "config_params")
            return original(*arguments, **options)

    after_import("datasets")(lambda datasets: fit_datasets(datasets, host))


def _fit_keywords(settings: Settings, options: dict[str, Any], *names: str) -> None:
    given = {name: options[name] for name in names if name in options}
    settings.in_object(given)
    options.update(given)
