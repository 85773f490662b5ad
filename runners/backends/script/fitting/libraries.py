"""Fits what a script sets in its own code, at the libraries that it hands those settings to."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from transformers import TrainingArguments

from runners.backends.script.fitting.settings import Settings
from runners.backends.script.hosting.host import Host
from runners.backends.script.hosting.imports import after_import
from runners.backends.script.wrapping import around

_MAX_ROWS = 2000  # of a data set. Far more than three steps take, since packing and filters use some up


def fit_libraries(host: Host, settings: Settings) -> None:
    if not host.fit:
        return

    @around("__post_init__", TrainingArguments)
    def fit_trainer(original: Callable[..., None], arguments: TrainingArguments) -> None:
        settings.in_object(arguments)
        original(arguments)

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

    @after_import("datasets")
    def fit_datasets(datasets: Any) -> None:
        def first_rows(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            return _cut(original(*arguments, **options), datasets)

        for name in ("load_dataset", "load_from_disk"):
            around(name, datasets)(first_rows)


def _fit_keywords(settings: Settings, options: dict[str, Any], *names: str) -> None:
    given = {name: options[name] for name in names if name in options}
    settings.in_object(given)
    options.update(given)


def _cut(loaded: Any, datasets: Any) -> Any:
    """Each run of the script would tokenize all of a large data set."""
    if isinstance(loaded, datasets.DatasetDict):
        return datasets.DatasetDict({name: _cut(split, datasets) for name, split in loaded.items()})
    is_large = isinstance(loaded, datasets.Dataset) and len(loaded) > _MAX_ROWS
    return loaded.select(range(_MAX_ROWS)) if is_large else loaded
