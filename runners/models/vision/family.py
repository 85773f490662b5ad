"""What matrix must know of a family's vision tower."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from runners.models.batch import Picture

MOST_TOKENS = 64  # of a picture, where the family leaves that open
# A miniature's special tokens. These bytes occur in no UTF-8 text.
FREE_IDS = range(0xF8, 0xFC)
SMALL_TOWER = {"hidden_size": 32, "intermediate_size": 48}


class Family(ABC):
    # Module names. All that lies under `roots` serves only pictures.
    roots: tuple[str, ...]
    blocks: str
    # By its field in the config: a special token's attribute in a tokenizer, and its text.
    special_tokens: Mapping[str, tuple[str, str]]
    in_template: str  # what a chat template writes for a picture
    reads_head_size = (
        True  # false: its text model's heads share out the hidden size, whatever the config says
    )

    def __init__(self, config: Any) -> None:
        self.config = config
        self.tower = config.vision_config

    @property
    def token(self) -> int:
        """The id of each position that a picture's features fill."""
        return self.config.image_token_id

    @property
    @abstractmethod
    def projectors(self) -> list[str]:
        """The modules that turn the tower's output into the text model's input."""

    @property
    @abstractmethod
    def frame(self) -> tuple[int, int]:
        """The tokens before and after a picture."""

    @property
    @abstractmethod
    def token_side(self) -> int:
        """In pixels."""

    @abstractmethod
    def image_processor(self) -> Any:
        """One that needs Pillow alone."""

    @abstractmethod
    def processor_fields(self) -> dict[str, Any]:
        """The content of processor_config.json."""

    @abstractmethod
    def pictures(self, arguments: Mapping[str, Any]) -> list[Picture]:
        """Those in a processor's output, or among the arguments of a call of the model."""

    def tower_arguments(self, pictures: Sequence[Picture], device: torch.device) -> dict[str, Any]:
        return {"pixel_values": torch.cat([picture.pixels for picture in pictures]).to(device)}

    @abstractmethod
    def text_arguments(self, is_picture: Tensor) -> dict[str, Any]:
        """What tells the text model of the pictures. `is_picture` is [rows, length]."""

    @abstractmethod
    def small_tower(self, text_width: int) -> dict[str, Any]:
        """The changes that make a miniature of the tower's config, which still takes the same pictures."""

    @abstractmethod
    def small_pictures(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The changes to the tower's config and to the model's that make a picture a few pixels."""

    def picture(self, image: Any) -> Picture:
        (picture,) = self.pictures(self.image_processor()(images=[image], return_tensors="pt"))
        return picture

    def ids_of(self, picture: Picture) -> list[int]:
        before, after = self.frame
        return [before, *[self.token] * picture.num_tokens, after]
