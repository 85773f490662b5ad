"""Takes the text model out of a multimodal config."""

from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from runners.models.hf.config import plain_fields

# These towers have no causal LM class of their own. Their RoPE has three axes, which are equal for text, so
# on text each is the plain family.
_PLAIN = {
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}


def text_tower(config: PreTrainedConfig) -> dict[str, Any] | None:
    """The config of the text tower as a model of its own, or None if the model has none."""
    if config.is_encoder_decoder or hasattr(config, "auto_map") or config.get_text_config() is config:
        return None
    text = config.get_text_config()
    fields = plain_fields(text)
    if text.model_type in _PLAIN:
        rope = {key: value for key, value in fields["rope_parameters"].items() if "mrope" not in key}
        rope.pop("type", None)
        fields |= {"model_type": _PLAIN[text.model_type], "rope_parameters": rope}
    elif type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    # The outer model owns the head, so its config decides these.
    for name, value in plain_fields(config).items():
        if name in ("tie_word_embeddings", "quantization_config") and value is not None:
            fields[name] = value
    return fields
