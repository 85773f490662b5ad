"""Finds where a rank's local part of a DTensor lies in the whole tensor."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from runners.observe.pieces import Piece


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward one, FSDP2 leaves some weights gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def local_pieces(name: str, tensor: Tensor) -> Iterator[Piece]:
    if not isinstance(tensor, DTensor):
        yield Piece(name, tensor)
        return
    if any(place.is_partial() for place in tensor.placements):  # a gradient that is summed once it is used
        tensor = tensor.redistribute(
            placements=[Replicate() if place.is_partial() else place for place in tensor.placements]
        )
    local = tensor.detach().to_local()
    for runs in itertools.product(*(_runs(tensor, dim) for dim in range(tensor.ndim))):
        yield Piece(name, local[tuple(part for _, part in runs)], tuple(start for start, _ in runs))


def _runs(tensor: DTensor, dim: int) -> list[tuple[int, slice]]:
    """The (global start, local slice) of each contiguous run of indices that this rank holds along `dim`.

    They are found by having torch shard a tensor of indices with the same placements as the data.
    """
    placements = [
        placement if getattr(placement, "dim", None) in (dim, dim - tensor.ndim) else Replicate()
        for placement in tensor.placements
    ]
    if all(placement.is_replicate() for placement in placements):
        return [(0, slice(None))]
    shape = [size if axis == dim else 1 for axis, size in enumerate(tensor.shape)]
    everything = torch.arange(tensor.shape[dim], device=tensor.device).view(shape)
    local = distribute_tensor(everything, tensor.device_mesh, placements, src_data_rank=None).to_local()
    indices = local.flatten().tolist()
    starts = [i for i, index in enumerate(indices) if i == 0 or index != indices[i - 1] + 1]
    return [
        (indices[start], slice(start, stop)) for start, stop in itertools.pairwise([*starts, len(indices)])
    ]
