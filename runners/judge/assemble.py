"""Puts the ranks' pieces of a tensor together."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from runners.observe.pieces import Piece

RankPieces = Sequence[tuple[int, Piece]]


class Malformed(Exception):
    """The pieces do not make up the tensor. The check fails with this reason."""


@dataclass(frozen=True)
class Conflict:
    ranks: tuple[int, int]
    difference: float


@dataclass(frozen=True)
class Assembly:
    values: Tensor  # fp64
    copies: Tensor  # how many pieces hold each element
    conflict: Conflict | None


def count_copies(pieces: RankPieces, shape: Sequence[int]) -> Tensor:
    copies = torch.zeros(shape, dtype=torch.uint8)
    for rank, piece in pieces:
        if not piece.fits(shape):
            place = f"{tuple(piece.tensor.shape)} at {piece.start}"
            raise Malformed(f"rank {rank} has the shape {place}, which does not fit {tuple(shape)}")
        if piece.tokens is not None and len(piece.tokens.unique()) < len(piece.tokens):
            raise Malformed(f"rank {rank} gives one token twice")
        copies[piece.index] += 1 if piece.held is None else piece.held
    return copies


def require_coverage(copies: Tensor, needed: Tensor | None = None) -> None:
    counted = copies if needed is None else copies[needed]
    if num_missing := counted.numel() - int(counted.count_nonzero()):
        if num_missing == counted.numel():
            raise Malformed("no rank has it")
        raise Malformed(f"no rank has {num_missing} of its {counted.numel()} elements")


def assemble(pieces: RankPieces, shape: Sequence[int], truth: Tensor | None = None) -> Assembly:
    """Where ranks disagree, keep the value that is farthest from `truth`: one wrong copy must fail."""
    copies = count_copies(pieces, shape)
    values = torch.zeros(shape, dtype=torch.float64)
    if copies.max() <= 1 and all(piece.held is None for _, piece in pieces):
        for _, piece in pieces:
            values[piece.index] = piece.tensor.double()
        return Assembly(values, copies, None)
    owners = torch.full(tuple(shape), -1, dtype=torch.int16)
    conflict = None
    for rank, piece in pieces:
        index, new = piece.index, piece.tensor.double()
        old, earlier = values[index], owners[index]
        held = torch.ones_like(new, dtype=torch.bool) if piece.held is None else piece.held
        take = held & (earlier < 0)
        differs = held & ~take & (new != old) & ~(new.isnan() & old.isnan())
        if differs.any():
            conflict = conflict or Conflict(
                (int(earlier[differs][0]), rank), (new - old)[differs].abs().max().item()
            )
            if truth is not None:
                take |= differs & (new.isnan() | ((new - truth[index]).abs() > (old - truth[index]).abs()))
        values[index], owners[index] = new.where(take, old), earlier.masked_fill(take, rank)
    return Assembly(values, copies, conflict)


def whole(pieces: RankPieces, shape: Sequence[int], truth: Tensor | None = None) -> Assembly:
    assembly = assemble(pieces, shape, truth)
    require_coverage(assembly.copies)
    return assembly
