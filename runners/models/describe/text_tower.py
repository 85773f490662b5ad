"""Takes the text model out of a multimodal config, and puts it back once it is shrunk or cut."""

from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from runners.models.hf.config import plain_fields
from runners.models.vision import family_of
from runners.models.vision.family import FREE_IDS

# These towers have no causal LM class of their own. Their RoPE has three axes, which are equal for text, so
# on text each is the plain family.
_PLAIN = {
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}
_NARROW_HEAD = 16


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


def whole_config(
    config: PreTrainedConfig, text: dict[str, Any], shrinks: bool, keeps_vocabulary: bool
) -> dict[str, Any]:
    """The config with the changes that `text` has made to the text tower."""
    whole, tower, family = plain_fields(config), text_tower(config) or {}, family_of(config)
    assert family
    changes = {name: value for name, value in text.items() if value != tower.get(name)}
    if "rope_parameters" in changes:
        changes["rope_parameters"] = whole["text_config"]["rope_parameters"] | changes["rope_parameters"]
    inner = whole["text_config"] | changes
    if not shrinks:
        return whole | {"text_config": inner}
    whole.pop("quantization_config", None)
    if not keeps_vocabulary:
        of_tower, of_model = family.small_pictures()
        whole |= of_model | dict(zip(family.special_tokens, FREE_IDS, strict=False))
        whole |= {name: 0 for name in ("pad_token_id", "bos_token_id", "eos_token_id") if whole.get(name)}
        whole["vision_config"] |= of_tower
    if not family.reads_head_size:
        inner = _with_narrow_heads(inner)
    small = whole["vision_config"] | family.small_tower(inner["hidden_size"])
    return whole | {"text_config": inner, "vision_config": small}


def _with_narrow_heads(text: dict[str, Any]) -> dict[str, Any]:
    """For an attention that takes its head size from the hidden size. RoPE's three axes keep their shares."""
    rope = dict(text["rope_parameters"])
    if sections := rope.get("mrope_section"):
        later = [_NARROW_HEAD // 2 * size // sum(sections) for size in sections[1:]]
        rope["mrope_section"] = [_NARROW_HEAD // 2 - sum(later), *later]
    width = _NARROW_HEAD * text["num_attention_heads"]
    return text | {"hidden_size": width, "head_dim": _NARROW_HEAD, "rope_parameters": rope}
