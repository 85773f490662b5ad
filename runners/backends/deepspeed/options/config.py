"""DeepSpeed's JSON config for a cell. It records lookups, since DeepSpeed ignores most unknown keys."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from runners.backends.deepspeed.options.option_effects import RECIPE_SECTIONS, checked_options
from runners.backends.deepspeed.settings.recipe import filled_options
from runners.backends.options.refusals import require_type_of
from runners.backends.protocol import Setup
from runners.errors import unknown

# Options under this key configure the model's layers. All other options go into DeepSpeed's config.
MODEL_OPTIONS = "model"
# ZeRO's `reduce_bucket_size` and `allgather_bucket_size` default to 5e8 elements, which is 2 GB in fp32 on
# each rank, however small the model is.
_MAX_BUCKET = 50_000_000


def model_options(setup: Setup) -> dict[str, Any]:
    require_type_of({}, MODEL_OPTIONS, setup.options.get(MODEL_OPTIONS))
    return setup.options.get(MODEL_OPTIONS) or {}


def engine_config(
    setup: Setup, microbatch_size: int, sections: Mapping[str, Any], is_pipeline: bool
) -> dict[str, Any]:
    bucket = min(_MAX_BUCKET, setup.traits.num_parameters // 2)
    ours = {
        "train_micro_batch_size_per_gpu": microbatch_size,
        "gradient_accumulation_steps": setup.num_microbatches,
        "gradient_clipping": setup.clip,
        "bf16": {"enabled": setup.dtype == torch.bfloat16},
        "fp16": {"enabled": setup.dtype == torch.float16, "loss_scale": setup.cell.dtype.loss_scale},
        "zero_optimization": {
            "stage": setup.layout.zero,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
            # Stage 3 keeps parameters up to this size gathered on every rank. The default of 100,000 elements
            # would cover every matrix of a miniature, so gathering would go untested.
            "stage3_param_persistence_threshold": setup.traits.hidden_size,
        },
        **sections,
    }
    config = _merge(ours, checked_options(setup, engine_options(setup), ours, is_pipeline))
    zero = dict.get(config, "zero_optimization", {})
    if not setup.trains and dict.get(zero, "stage") in (1, 2):
        zero["stage"] = 0  # these stages need an optimizer, and change nothing in a forward pass
    return config


def engine_options(setup: Setup) -> dict[str, Any]:
    return {name: value for name, value in filled_options(setup.cell).items() if name != MODEL_OPTIONS}


def _merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = Watched(base)
    for key, value in changes.items():
        merged[key] = _merge(base.get(key, {}), value) if isinstance(value, dict) else value
    return merged


class Watched(dict[str, Any]):
    """A section of the config that records each key that is looked up, with the default that came with it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.asked: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        self.asked.setdefault(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.asked.setdefault(str(key))
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        if self.asked.get(key) is None:
            self.asked[key] = default
        return super().get(key, default)

    def __iter__(self) -> Iterator[str]:
        """Makes `**section` look up each key. The class that takes them refuses unknown ones itself."""
        return super().__iter__()


def reject_unread(options: Mapping[str, Any], config: dict[str, Any], prefix: str = "") -> None:
    # Nothing is looked up in a section that pydantic takes whole, and pydantic refuses unknown keys itself.
    if not (asked := getattr(config, "asked", None)):
        return
    # The config lacks the options that the cell's settings stand in for.
    for key in [key for key in options if key in dict.keys(config)]:
        value = dict.get(config, key)
        path = f"{prefix}{key}"
        if key not in asked:
            raise unknown("DeepSpeed option", path, [f"{prefix}{name}" for name in asked])
        if path not in RECIPE_SECTIONS:
            require_type_of(asked[key], path, value)
            if isinstance(value, dict) and isinstance(options[key], dict):
                reject_unread(options[key], value, f"{path}.")
