"""The rule by which the truth dequantizes: a stored value times its block's scale, rounded to fp32.

It shares no code with transformers' quantizers, which `weights` holds to it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runners.models.quantized.formats import MX_GROUP, Scaled, Shape

# The magnitudes of a 4-bit float, by its two bits of exponent and one of mantissa. The fourth is the sign.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
MX_BIAS = 127  # of a scale's exponent
_MX_NAN = 255


class Dequantized:
    """Stands in for safetensors' slice of a plain tensor, and reads only the part that is asked for."""

    def __init__(self, weight: Scaled, open_file: Callable[[Path], Any]) -> None:
        self._weight = weight
        self._values = open_file(weight.values.path).get_slice(weight.values.key)
        self._scales = open_file(weight.scales.path).get_slice(weight.scales.key)

    def get_dtype(self) -> str:
        return "F32"

    def get_shape(self) -> Shape:
        if self._weight.block:
            return self._weight.values.shape
        num_experts, num_outputs, num_groups, _ = self._weight.values.shape
        return num_experts, num_groups * MX_GROUP, num_outputs

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Tensor:
        shape, given = self.get_shape(), index if isinstance(index, tuple) else (index,)
        parts = (*given, *[slice(None)] * (len(shape) - len(given)))
        box = [slice(*part.indices(size)[:2]) for part, size in zip(parts, shape, strict=True)]
        return self._block_fp8(box) if self._weight.block else self._mxfp4(*box)

    def _block_fp8(self, box: list[slice]) -> Tensor:
        *stacked, rows, columns = box
        height, width = self._weight.block
        scales = self._scales[...][tuple(stacked)].float()
        scales = scales.index_select(-2, torch.arange(rows.start, rows.stop) // height)
        scales = scales.index_select(-1, torch.arange(columns.start, columns.stop) // width)
        return scales.mul_(self._values[tuple(box)].float())

    def _mxfp4(self, experts: slice, inputs: slice, outputs: slice) -> Tensor:
        weights = torch.empty([part.stop - part.start for part in (experts, inputs, outputs)])
        numbers = torch.tensor([*E2M1, *(-magnitude for magnitude in E2M1)])
        for weight, expert in zip(weights, range(experts.start, experts.stop), strict=True):
            packed = self._values[expert : expert + 1, outputs][0].int()  # [outputs, groups, bytes]
            exponents = self._scales[expert : expert + 1, outputs][0].int()
            codes = torch.stack([packed % 16, packed // 16], dim=-1).flatten(-2)
            powers = torch.exp2(exponents.double() - MX_BIAS).masked_fill(exponents == _MX_NAN, torch.nan)
            weight.copy_((numbers[codes] * powers.float()[..., None]).flatten(-2)[:, inputs].T)
        return weights
