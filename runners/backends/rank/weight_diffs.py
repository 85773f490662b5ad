"""Compares a rank's weights with the source checkpoint."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import torch

from runners.models.checkpoint.source import Source
from runners.observe.pieces import Kind, Piece

_ELEMENTS_AT_ONCE = 1 << 20


@torch.no_grad()
def mismatches(
    pieces: Iterable[Piece], source: Source, unchecked: Collection[str] = ()
) -> Iterator[tuple[Kind, Piece]]:
    """Compare each piece with the source checkpoint on this rank, so that no weights need to be saved.

    Each yielded piece keeps its name, offset and shape, but holds only its largest absolute difference.
    The source has no values for those that are `unchecked`.
    """
    # The pieces share their buffers. Allocating one per piece, with the small results allocated in between,
    # fragments the heap and wastes gigabytes.
    buffers = {dtype: torch.empty(0, dtype=dtype) for dtype in (source.dtype, torch.float32)}
    for piece in pieces:
        if not piece.tensor.numel():
            continue
        largest = torch.zeros((), dtype=torch.float64)
        shape = source.tensors.get(piece.name)
        if shape is not None and piece.name not in unchecked and piece.fits(shape):
            if not piece.tensor.ndim:
                largest = (piece.tensor.cpu().double() - source.read(piece.name)).abs()
                yield Kind.MISMATCH, replace(piece, tensor=largest)
                continue
            num_rows = max(1, _ELEMENTS_AT_ONCE // piece.tensor[0].numel())
            for first in range(0, len(piece.tensor), num_rows):
                rows = slice(first, first + num_rows)
                ours = piece.tensor[rows].cpu()
                theirs = buffers[source.dtype_of(piece.name, ours.dtype)].resize_(ours.shape)
                source.fill(Piece(piece.name, theirs, (piece.start[0] + first, *piece.start[1:])))
                if not torch.equal(ours, theirs):
                    difference = (ours.double() - theirs.double()).abs()
                    held = difference if piece.held is None else difference.where(piece.held[rows].cpu(), 0)
                    largest = torch.maximum(largest, held.max())
        yield Kind.MISMATCH, replace(piece, tensor=largest.expand(piece.tensor.shape))
