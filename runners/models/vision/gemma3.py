"""Gemma 3's SigLIP tower. Every picture is resized to one square, and its tokens all see each other."""

from collections.abc import Mapping
from typing import Any

import transformers
from torch import Tensor

from runners.models.batch import Picture
from runners.models.vision.family import SMALL_TOWER, Family


class Gemma3(Family):
    roots = ("model.vision_tower", "model.multi_modal_projector")
    blocks = "model.vision_tower.encoder.layers"
    special_tokens = {
        "boi_token_index": ("boi_token", "<start_of_image>"),
        "eoi_token_index": ("eoi_token", "<end_of_image>"),
        "image_token_index": ("image_token", "<image_soft_token>"),
    }
    in_template = "<start_of_image>"

    @property
    def projectors(self) -> list[str]:
        return ["model.multi_modal_projector"]

    @property
    def frame(self) -> tuple[int, int]:
        return self.config.boi_token_index, self.config.eoi_token_index

    @property
    def token_side(self) -> int:
        return self.tower.image_size // 2

    def image_processor(self) -> Any:
        side = self.tower.image_size
        return transformers.Gemma3ImageProcessorPil(size={"height": side, "width": side})

    def processor_fields(self) -> dict[str, Any]:
        return {"processor_class": "Gemma3Processor", "image_seq_length": self.config.mm_tokens_per_image}

    def pictures(self, arguments: Mapping[str, Any]) -> list[Picture]:
        return [
            Picture.of(one, self.config.mm_tokens_per_image) for one in arguments["pixel_values"].split(1)
        ]

    def text_arguments(self, is_picture: Tensor) -> dict[str, Any]:
        return {"token_type_ids": is_picture.long()}

    def small_tower(self, text_width: int) -> dict[str, Any]:
        return SMALL_TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}

    def small_pictures(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {"patch_size": 4, "image_size": 24}, {"mm_tokens_per_image": 9}
