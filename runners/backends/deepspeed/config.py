"""DeepSpeed's JSON config for a cell."""

from collections.abc import Mapping
from typing import Any

import torch

from runners.backends.protocol import Setup
from runners.errors import unknown

# Options under this key configure the model's layers. All other options go into DeepSpeed's config.
MODEL_OPTIONS = "model"
# ZeRO's `reduce_bucket_size` and `allgather_bucket_size` default to 5e8 elements, which is 2 GB in fp32 on
# each rank, however small the model is.
_MAX_BUCKET = 50_000_000


class _Watched(dict[str, Any]):
    """A config dict that records which keys DeepSpeed reads.

    DeepSpeed silently ignores most unknown keys, so a key that it never reads reveals a misspelt option.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.asked: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.asked.add(str(key))
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)


def engine_config(setup: Setup, microbatch_size: int, sections: Mapping[str, Any]) -> dict[str, Any]:
    bucket = min(_MAX_BUCKET, setup.traits.num_parameters // 2)
    stage = setup.layout.zero if setup.trains or setup.layout.zero == 3 else 0
    ours = {
        "train_micro_batch_size_per_gpu": microbatch_size,
        "gradient_accumulation_steps": setup.num_microbatches,
        "gradient_clipping": setup.clip,
        "bf16": {"enabled": setup.dtype == torch.bfloat16},
        "fp16": {"enabled": setup.dtype == torch.float16, "loss_scale": setup.cell.dtype.loss_scale},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
            # Stage 3 keeps parameters up to this size gathered on every rank. The default of 100,000 elements
            # would cover every matrix of a miniature, so gathering would go untested.
            "stage3_param_persistence_threshold": setup.traits.hidden_size,
        },
        **sections,
    }
    return _merge(ours, _engine_options(setup))


def reject_unread_options(setup: Setup, config: dict[str, Any]) -> None:
    _reject_unread(_engine_options(setup), config, "")


def _engine_options(setup: Setup) -> dict[str, Any]:
    return {name: value for name, value in setup.options.items() if name != MODEL_OPTIONS}


def _merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = _Watched(base)
    for key, value in changes.items():
        merged[key] = _merge(base.get(key, {}), value) if isinstance(value, dict) else value
    return merged


def _reject_unread(options: Mapping[str, Any], config: dict[str, Any], path: str) -> None:
    # Only top-level keys are checked. DeepSpeed passes sections such as `zero_optimization` whole to a
    # `DeepSpeedConfigModel`, which rejects unknown keys itself.
    asked = set(getattr(config, "asked", ()))
    for key, value in options.items():
        if not path and key not in asked:
            raise unknown("DeepSpeed option", key, asked)
        if isinstance(value, dict):
            _reject_unread(value, dict.get(config, key, {}), f"{path}{key}.")
