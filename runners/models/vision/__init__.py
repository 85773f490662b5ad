"""The families that take pictures: how each cuts one up, and hands it to its model."""

from runners.models.vision.family import Family
from runners.models.vision.gemma3 import Gemma3
from runners.models.vision.qwen import Qwen3Vl, Qwen25Vl

_FAMILIES: dict[str, type[Family]] = {"gemma3": Gemma3, "qwen2_5_vl": Qwen25Vl, "qwen3_vl": Qwen3Vl}


def family_of(config: object) -> Family | None:
    """None of any config but that of a whole multimodal model which is known."""
    kind = _FAMILIES.get(getattr(config, "model_type", ""))
    return kind(config) if kind else None
