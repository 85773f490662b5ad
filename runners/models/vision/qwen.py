"""Qwen's towers. A picture keeps its proportions, and is a list of patches with their grid."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from runners.models.batch import Picture
from runners.models.vision.family import MOST_TOKENS, SMALL_TOWER, Family

_SMALL_PATCH = 4


class _Qwen(Family):
    roots = ("model.visual",)
    blocks = "model.visual.blocks"
    special_tokens = {
        "vision_start_token_id": ("vision_start_token", "<|vision_start|>"),
        "vision_end_token_id": ("vision_end_token", "<|vision_end|>"),
        "image_token_id": ("image_token", "<|image_pad|>"),
        "video_token_id": ("video_token", "<|video_pad|>"),
    }
    in_template = "<|vision_start|><|image_pad|><|vision_end|>"
    _colours: Mapping[str, list[float]] = {}

    @property
    def projectors(self) -> list[str]:
        return ["model.visual.merger"]

    @property
    def frame(self) -> tuple[int, int]:
        return self.config.vision_start_token_id, self.config.vision_end_token_id

    @property
    def token_side(self) -> int:
        return self.tower.patch_size * self.tower.spatial_merge_size

    def image_processor(self) -> Any:
        return transformers.Qwen2VLImageProcessorPil(
            patch_size=self.tower.patch_size,
            merge_size=self.tower.spatial_merge_size,
            temporal_patch_size=self.tower.temporal_patch_size,
            size={"shortest_edge": self.token_side**2, "longest_edge": MOST_TOKENS * self.token_side**2},
            **self._colours,
        )

    def pictures(self, arguments: Mapping[str, Any]) -> list[Picture]:
        grids = arguments["image_grid_thw"]
        merged = self.tower.spatial_merge_size**2
        return [
            Picture.of(patches, len(patches) // merged, grid.tolist())
            for patches, grid in zip(
                arguments["pixel_values"].split(grids.prod(-1).tolist()), grids, strict=True
            )
        ]

    def tower_arguments(self, pictures: Sequence[Picture], device: torch.device) -> dict[str, Any]:
        grids = torch.tensor([picture.grid for picture in pictures], device=device)
        return super().tower_arguments(pictures, device) | {"image_grid_thw": grids}

    def text_arguments(self, is_picture: Tensor) -> dict[str, Any]:
        # With no positions, the model works out its three axes from the grids and the mask.
        return {"mm_token_type_ids": is_picture.int(), "position_ids": None}

    def small_tower(self, text_width: int) -> dict[str, Any]:
        return SMALL_TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": text_width}

    def small_pictures(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {"patch_size": _SMALL_PATCH}, {}


class Qwen25Vl(_Qwen):
    reads_head_size = False

    def processor_fields(self) -> dict[str, Any]:
        return {"processor_class": "Qwen2_5_VLProcessor"}

    def small_tower(self, text_width: int) -> dict[str, Any]:
        return super().small_tower(text_width) | {"fullatt_block_indexes": [1]}

    def small_pictures(self) -> tuple[dict[str, Any], dict[str, Any]]:
        window = 2 * _SMALL_PATCH * self.tower.spatial_merge_size  # two tokens, so that a picture has several
        return {"patch_size": _SMALL_PATCH, "window_size": window}, {}


class Qwen3Vl(_Qwen):
    _colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}

    @property
    def projectors(self) -> list[str]:
        count = len(self.tower.deepstack_visual_indexes)
        return [*(f"model.visual.deepstack_merger_list.{i}" for i in range(count)), *super().projectors]

    def processor_fields(self) -> dict[str, Any]:
        return {"processor_class": "Qwen3VLProcessor"}

    def small_tower(self, text_width: int) -> dict[str, Any]:
        taken = [0, 1][: len(self.tower.deepstack_visual_indexes)]
        own = {"deepstack_visual_indexes": taken, "num_position_embeddings": 16}
        return super().small_tower(text_width) | own
