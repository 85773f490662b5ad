"""The workaround for transformers' loader of block-fp8 checkpoints."""

from typing import Any

import torch
from torch import Tensor
from transformers import modeling_utils

_SCALES = "_scale_inv"


def spread_block_scales() -> None:
    """Give the loader a scale for each value, in place of one for each block.

    It takes a block's size to be a tensor's size over its number of scales, after it has split both over
    the ranks. That holds only for whole blocks, as blocks of one value always are.
    """
    load = modeling_utils.convert_and_load_state_dict_in_model

    def load_with_spread_scales(model: Any, state_dict: dict[str, Any], **more: Any) -> Any:
        quantization = getattr(model.config, "quantization_config", None)
        block = getattr(quantization, "weight_block_size", None)
        if block and getattr(quantization, "dequantize", False):
            state_dict = state_dict | {
                key: _Spread(scales, state_dict[key.removesuffix(_SCALES)].get_shape(), block)
                for key, scales in state_dict.items()
                if key.endswith(_SCALES)
            }
        return load(model=model, state_dict=state_dict, **more)

    modeling_utils.convert_and_load_state_dict_in_model = load_with_spread_scales


class _Spread:
    """Like a slice of safetensors, it takes no memory until it is read."""

    def __init__(self, scales: Any, shape: list[int], block: tuple[int, int]) -> None:
        self._scales, self._shape, self._block = scales, shape, block

    def get_shape(self) -> list[int]:
        return self._shape

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, index: Any) -> Tensor:
        spread = torch.kron(self._scales[...].float(), torch.ones(self._block))
        return spread[..., : self._shape[-2], : self._shape[-1]][index].clone()
