"""Writes weights as a Hugging Face checkpoint."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from runners.cell import Model
from runners.models.checkpoint.stored_names import stores_readable_tensors
from runners.models.hf.config import build_empty, load_config


def save_checkpoint(model: Model, weights: Mapping[str, Tensor], folder: Path) -> None:
    module = build_empty(load_config(model), model.trust_remote_code)
    module.load_state_dict(weights, strict=False, assign=True)
    module.tie_weights()
    module.save_pretrained(folder, save_original_format=stores_readable_tensors(module))
