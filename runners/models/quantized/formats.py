"""The quantized formats that matrix reads, and the names and shapes of their tensors. Imports no torch.

Block-fp8 stores a matrix in fp8, with one factor for each block of it. The last blocks may be smaller.
mxfp4 stores stacked experts transposed, two values to a byte, with one power of two for each 32 inputs.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from runners.cell import Model
from runners.errors import UsageError
from runners.parameters import Role

FIELD = "quantization_config"
BLOCK_FP8, MXFP4 = "fp8", "mxfp4"
FP8_SCALES, MX_VALUES, MX_SCALES = "_scale_inv", "_blocks", "_scales"  # each follows a parameter's name
MX_GROUP = 32
Shape = tuple[int, ...]


def quantization_of(config: Mapping[str, Any]) -> Any:
    return config.get(FIELD) or (config.get("text_config") or {}).get(FIELD)


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    plain = {name: value for name, value in config.items() if name != FIELD}
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"] = without_quantization(plain["text_config"])
    return plain


def unread_format(quantization: Any) -> str | None:
    """The format's name, unless it is one that matrix reads."""
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if method != BLOCK_FP8:
        return None if method == MXFP4 else str(method or "an unnamed method")
    if quantization.get("expert_dtype", BLOCK_FP8) != BLOCK_FP8:
        return f"fp8, with experts in {quantization['expert_dtype']}"
    block = quantization.get("weight_block_size")
    is_pair = isinstance(block, list) and len(block) == 2
    if not (is_pair and all(isinstance(size, int) and size > 0 for size in block)):
        return "fp8 that has no weight_block_size of two numbers"
    return None


def block_of(quantization: Mapping[str, Any] | None) -> Shape:
    """The rows and columns of a block. Empty unless the format is block-fp8."""
    if quantization and quantization["quant_method"] == BLOCK_FP8:
        return tuple(quantization["weight_block_size"])
    return ()


def grid_shape(shape: Shape, block: Shape) -> Shape:
    return (*shape[:-2], *(-(-size // step) for size, step in zip(shape[-2:], block, strict=True)))


def has_ragged_blocks(model: Model, num_parts: int = 1) -> bool:
    """Whether a matrix ends in a smaller block than its first, or a cut into equal parts would split one."""
    if not (block := block_of(model.quantization)):
        return False
    parameters = model.traits.parameters.parameters.values()
    matrices = (one for one in parameters if one.layer is not None and one.role is not Role.ROUTER)
    return any(
        (size > step or num_parts > 1) and size % (step * num_parts)
        for matrix in matrices
        if len(matrix.shape) > 1
        for size, step in zip(matrix.shape[-2:], block, strict=True)
    )


@dataclass(frozen=True)
class Stored:
    """A tensor as its file's header lists it."""

    path: Path
    key: str
    dtype: str  # safetensors' name, such as F8_E4M3
    shape: Shape


@dataclass(frozen=True)
class Scaled:
    """The two tensors that make up one weight. They may lie in different shards."""

    name: str
    values: Stored
    scales: Stored
    block: Shape = ()  # empty for mxfp4


def scaled_weights(folder: Path, files: Iterable[Path]) -> list[Scaled]:
    """Pairs each quantized tensor with its scales. Only the headers are read."""
    stored = {}
    for path in files:
        with safe_open(path, "numpy") as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                header = file.get_slice(key)
                stored[key] = Stored(path, key, header.get_dtype(), tuple(header.get_shape()))
    packed = [one for one in stored.values() if one.key.endswith(MX_VALUES) and one.dtype == "U8"]
    in_fp8 = [
        one
        for key, one in stored.items()
        if key + FP8_SCALES in stored or (one.dtype.startswith("F8") and not key.endswith(FP8_SCALES))
    ]
    if not (packed or in_fp8):
        return []
    config = folder / "config.json"
    quantization = quantization_of(json.loads(config.read_bytes())) if config.is_file() else None
    method = quantization["quant_method"] if quantization and not unread_format(quantization) else None
    for tensors, needed in ((packed, MXFP4), (in_fp8, BLOCK_FP8)):
        if tensors and method != needed:
            raise UsageError(
                f"{tensors[0].path} stores {tensors[0].key} in {needed}, but {config} has no {FIELD} "
                "that says so. Restore the checkpoint's own config."
            )
    block = block_of(quantization)
    return [*(_mxfp4(one, stored) for one in packed), *(_block_fp8(one, stored, block) for one in in_fp8)]


def _mxfp4(values: Stored, stored: Mapping[str, Stored]) -> Scaled:
    name = values.key.removesuffix(MX_VALUES)
    if len(values.shape) != 4 or values.shape[-1] != MX_GROUP // 2:
        raise UsageError(f"{values.key} in {values.path} has the shape {values.shape}, which is not mxfp4's.")
    return Scaled(name, values, _scales(values, stored, name + MX_SCALES, values.shape[:-1], ("U8",)))


def _block_fp8(values: Stored, stored: Mapping[str, Stored], block: Shape) -> Scaled:
    if not values.dtype.startswith("F8") or len(values.shape) < 2:
        raise UsageError(f"{values.key} in {values.path} is no fp8 matrix, so no block's scale fits it.")
    shape, dtypes = grid_shape(values.shape, block), ("F32", "BF16", "F16", "F8_E8M0")
    return Scaled(values.key, values, _scales(values, stored, values.key + FP8_SCALES, shape, dtypes), block)


def _scales(
    values: Stored, stored: Mapping[str, Stored], key: str, shape: Shape, dtypes: Iterable[str]
) -> Stored:
    if not (scales := stored.get(key)):
        raise UsageError(
            f"{values.path} has {values.key} without its scales, {key}. Download or save it again."
        )
    if scales.shape != shape:
        raise UsageError(f"{key} in {scales.path} has the shape {scales.shape}, but its blocks need {shape}.")
    if scales.dtype not in dtypes:
        raise UsageError(f"{key} in {scales.path} is {scales.dtype}, but must be {' or '.join(dtypes)}.")
    return scales
