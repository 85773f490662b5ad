"""Loads and saves a Hugging Face model with its weights, the same way for the reference and the backends."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from runners.cell import Model
from runners.models.checkpoint.source import Source
from runners.models.hf.config import build_empty, load_config
from runners.models.quantized.formats import FIELD


def save_checkpoint(model: Model, weights: Mapping[str, Tensor], folder: Path) -> None:
    module = build_empty(load_config(model), model.trust_remote_code)
    module.load_state_dict(weights, strict=False, assign=True)
    module.tie_weights()
    module.save_pretrained(folder, save_original_format=_stores_readable_tensors(module))


def stored_name_finder(model: PreTrainedModel) -> Callable[[str], str]:
    """A function from a tensor's name in memory to the name that the family's checkpoints give it."""
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    backwards = [step.reverse_transform() for step in reversed(conversions) if type(step) is WeightRenaming]

    def stored_name(name: str) -> str:
        for renaming in backwards:
            name, _ = renaming.rename_source_key(name)
        return name

    return stored_name


def _stores_readable_tensors(model: PreTrainedModel) -> bool:
    """Whether the family's checkpoints differ from the memory only in names and in unstacked experts."""
    return all(
        type(step).__name__ in ("WeightRenaming", "PrefixChange")
        or all(".*." in pattern and "experts" in pattern for pattern in step.source_patterns)
        for step in get_model_conversion_mapping(model, add_legacy=False)
    )


def load_pretrained(
    model: Model, weights: Source | Path, config: PreTrainedConfig, **arguments: Any
) -> PreTrainedModel:
    """A quantized `Source` is dequantized by our rule, unless `config` leaves that to transformers."""
    folder = weights.folder if isinstance(weights, Source) else weights
    is_ours = isinstance(weights, Source) and weights.is_quantized and not hasattr(config, FIELD)
    if model.trust_remote_code and not is_ours:
        return AutoModelForCausalLM.from_pretrained(
            folder, config=config, trust_remote_code=True, **arguments
        )
    classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if model.traits.vision else MODEL_FOR_CAUSAL_LM_MAPPING
    model_class = type(build_empty(config, True)) if model.trust_remote_code else classes[type(config)]
    # transformers would not find a text tower's weights under their names in the multimodal checkpoint.
    if isinstance(weights, Source) and (is_ours or not folder or weights.holds_other_towers):
        names = weights.tensors if folder else weights.shapes
        state = {name: weights.read(name) for name in names if name not in weights.adapter}
        return model_class.from_pretrained(None, config=config, state_dict=state, **arguments)
    return model_class.from_pretrained(folder, config=config, **arguments)
