"""Loads a Hugging Face model with its weights, the same way for the reference and for the backends."""

from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from runners.cell import Model
from runners.models.checkpoint.source import Source


def load_pretrained(
    model: Model, weights: Source | Path, config: PreTrainedConfig, **arguments: Any
) -> PreTrainedModel:
    folder = weights.folder if isinstance(weights, Source) else weights
    if model.trust_remote_code:
        return AutoModelForCausalLM.from_pretrained(
            folder, config=config, trust_remote_code=True, **arguments
        )
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    # transformers would not find a text tower's weights under their names in the multimodal checkpoint.
    if isinstance(weights, Source) and (not folder or weights.holds_other_towers):
        names = weights.tensors if folder else weights.shapes
        state = {name: weights.read(name) for name in names if name not in weights.adapter}
        return model_class.from_pretrained(None, config=config, state_dict=state, **arguments)
    return model_class.from_pretrained(folder, config=config, **arguments)
