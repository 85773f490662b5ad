"""Checksums of a rank's tensors and of its random state."""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

from runners.cell import Device
from runners.observe.pieces import Piece


def checksum(tensor: Tensor, so_far: int = 0) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, so_far)


def by_name(pieces: Iterable[Piece]) -> dict[str, int]:
    sums: dict[str, int] = {}
    for piece in pieces:
        held = piece.tensor if piece.held is None else piece.tensor[piece.held.to(piece.tensor.device)]
        if held.numel():
            sums[piece.name] = checksum(held, sums.get(piece.name, 0))
    return sums


def dropouts_generator(device: Device) -> torch.Generator:
    if device == "cuda":
        return torch.cuda.default_generators[torch.cuda.current_device()]
    return torch.default_generator
