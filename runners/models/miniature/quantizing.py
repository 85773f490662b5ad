"""Stores a miniature's checkpoint quantized, and in shards, as DeepSeek-V3 and gpt-oss are published.

The scales are larger than they need be, each by a factor of its own. Those of random weights would
otherwise be so alike that a block with another's scale would hardly show in the outputs.
"""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from runners.cell import Model
from runners.errors import UsageError
from runners.models.checkpoint.files import INDEX, weight_files
from runners.models.checkpoint.source import Source
from runners.models.quantized import formats
from runners.models.quantized.reading import E2M1, MX_BIAS
from runners.parameters import Role

_FP8 = torch.float8_e4m3fn
_IN_FP8 = (Role.ATTENTION, Role.MLP, Role.EXPERT)
_SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")


def store_quantized(model: Model, folder: Path, seed: int) -> None:
    """Replaces the plain checkpoint in `folder`."""
    generator, block = torch.Generator().manual_seed(seed), formats.block_of(model.quantization)
    parameters, files = model.traits.parameters, weight_files(folder)
    source = Source(None, parameters, torch.float32)
    plain = {key: values for file in files for key, values in load_file(file).items()}
    stored: dict[str, Tensor] = {}
    for key, values in plain.items():
        name = source.piece(key, values).name
        role = parameters[name].role if name in parameters else None
        if block and role in _IN_FP8 and values.ndim == 2 and key.endswith(".weight"):
            stored[key], stored[key + formats.FP8_SCALES] = to_block_fp8(values, block, generator)
        elif not block and role is Role.EXPERT and values.ndim == 3:
            stored[key + formats.MX_VALUES], stored[key + formats.MX_SCALES] = to_mxfp4(values, generator)
        else:
            stored[key] = values
    if stored.keys() == plain.keys():
        raise UsageError(f"{model.name} has no weights that its {formats.FIELD} could quantize.")
    for file in files:
        file.unlink()
    _save_in_shards(stored, folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {formats.FIELD: model.quantization}))


def to_block_fp8(matrix: Tensor, block: tuple[int, ...], generator: torch.Generator) -> tuple[Tensor, Tensor]:
    largest = F.max_pool2d(matrix.abs()[None], block, ceil_mode=True)[0]
    scales = largest / torch.finfo(_FP8).max * (1 + 3 * torch.rand(largest.shape, generator=generator))
    spread = torch.kron(scales, torch.ones(block))[: matrix.shape[0], : matrix.shape[1]]
    return (matrix / spread).to(_FP8), scales


def to_mxfp4(experts: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """`experts` is [experts, inputs, outputs]."""
    if experts.shape[1] % formats.MX_GROUP:
        raise UsageError(f"mxfp4 needs experts whose inputs are a multiple of {formats.MX_GROUP}.")
    groups = experts.mT.unflatten(-1, (-1, formats.MX_GROUP))
    exponents = (groups.abs().amax(-1) / E2M1[-1]).log2().ceil()
    exponents += torch.randint(2, exponents.shape, generator=generator)
    magnitudes = groups.abs() / exponents.exp2()[..., None]
    codes = (magnitudes[..., None] - torch.tensor(E2M1)).abs().argmin(-1) + len(E2M1) * (groups < 0)
    packed = codes[..., 0::2] + 16 * codes[..., 1::2]
    return packed.to(torch.uint8).contiguous(), (exponents + MX_BIAS).to(torch.uint8).contiguous()


def _save_in_shards(tensors: dict[str, Tensor], folder: Path) -> None:
    """The cut parts a weight from its scales, as it does in the published checkpoints."""
    keys = sorted(tensors)
    scales = [key for key in keys if key.endswith((formats.FP8_SCALES, formats.MX_SCALES))]
    cut = keys.index(scales[len(scales) // 2])
    shards = {key: _SHARDS[number >= cut] for number, key in enumerate(keys)}
    for shard in _SHARDS:
        own = {key: tensors[key] for key in keys if shards[key] == shard}
        save_file(own, folder / shard, metadata={"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}))
