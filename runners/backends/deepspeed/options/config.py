"""DeepSpeed's JSON config for a cell."""

from collections.abc import Mapping
from typing import Any

import torch

from runners.backends.deepspeed.options.option_effects import checked_options
from runners.backends.deepspeed.options.watched_config import Watched, reject_unread
from runners.backends.deepspeed.settings.auto import filled_options
from runners.backends.options.refusals import require_type_of
from runners.backends.protocol import Setup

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
    config = _merge(ours, checked_options(setup, _engine_options(setup), ours, is_pipeline))
    zero = dict.get(config, "zero_optimization", {})
    if not setup.trains and dict.get(zero, "stage") in (1, 2):
        zero["stage"] = 0  # these stages need an optimizer, and change nothing in a forward pass
    return config


def reject_unread_options(setup: Setup, config: dict[str, Any]) -> None:
    reject_unread(_engine_options(setup), config)


def _engine_options(setup: Setup) -> dict[str, Any]:
    return {name: value for name, value in filled_options(setup.cell).items() if name != MODEL_OPTIONS}


def _merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = Watched(base)
    for key, value in changes.items():
        merged[key] = _merge(base.get(key, {}), value) if isinstance(value, dict) else value
    return merged
