"""Puts the ranks' pieces of a tensor together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from runners.observe import spill
from runners.observe.pieces import Piece

RankPieces = Sequence[tuple[int, Piece]]
_ONE = torch.ones((), dtype=torch.uint8)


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
    copies = spill.zeros(shape, torch.uint8)
    for rank, piece in pieces:
        if not piece.fits(shape):
            place = f"{tuple(piece.tensor.shape)} at {piece.start}"
            raise Malformed(f"rank {rank} has the shape {place}, which does not fit {tuple(shape)}")
        if piece.tokens is not None and len(piece.tokens.unique()) < len(piece.tokens):
            raise Malformed(f"rank {rank} gives one token twice")
        for part in _in_parts(piece):
            copies[part.index] += 1 if part.held is None else part.held
    return copies


def require_coverage(copies: Tensor, needed: Tensor | None = None) -> None:
    if not any(copies.stride()) and copies.numel() and copies[(0,) * copies.ndim]:
        return
    counted = copies if needed is None else copies[needed]
    if num_missing := counted.numel() - int(counted.count_nonzero()):
        if num_missing == counted.numel():
            raise Malformed("no rank has it")
        raise Malformed(f"no rank has {num_missing} of its {counted.numel()} elements")


def assemble(pieces: RankPieces, shape: Sequence[int], truth: Tensor | None = None) -> Assembly:
    """Where ranks disagree, keep the value that is farthest from `truth`: one wrong copy must fail."""
    agreed = agreed_whole(pieces, shape)
    if agreed is not None:
        return Assembly(spill.keep(agreed, torch.float64), (len(pieces) * _ONE).expand(shape), None)
    copies = count_copies(pieces, shape)
    values = spill.zeros(shape, torch.float64)
    parts = [(rank, part) for rank, piece in pieces for part in _in_parts(piece)]
    if copies.max() <= 1 and all(piece.held is None for _, piece in pieces):
        for _, piece in parts:
            values[piece.index] = piece.tensor.double()
        return Assembly(values, copies, None)
    owners = spill.zeros(shape, torch.int16).sub_(1)
    conflict = None
    for rank, piece in parts:
        index, new = piece.index, piece.tensor.double()
        old, earlier = values[index], owners[index]
        # Most pieces are the first in their place, or equal to the one before.
        if piece.held is None and earlier.max() < 0:
            values[index], owners[index] = new, rank
            continue
        if piece.held is None and earlier.min() >= 0 and new.equal(old):
            continue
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


def agreed_whole(pieces: RankPieces, shape: Sequence[int]) -> Tensor | None:
    """The recorded tensor itself, if each piece is all of it and they are equal. It must not be changed."""
    if not (pieces and all(_is_all_of_it(piece, shape) for _, piece in pieces)):
        return None
    first, *others = (piece.tensor for _, piece in pieces)
    return first if all(other.dtype == first.dtype and other.equal(first) for other in others) else None


def _is_all_of_it(piece: Piece, shape: Sequence[int]) -> bool:
    is_plain = piece.held is None and piece.tokens is None and not any(piece.offset)
    return is_plain and piece.tensor.shape == tuple(shape) and len(piece.offset) <= len(shape)


def _in_parts(piece: Piece) -> Iterator[Piece]:
    for rows in spill.parts(piece.tensor.shape):
        if not isinstance(rows, slice):
            yield piece
            continue
        held, tokens = (None if mask is None else mask[rows] for mask in (piece.held, piece.tokens))
        first = piece.start[0] + (rows.start if tokens is None else 0)
        yield Piece(piece.name, piece.tensor[rows], (first, *piece.start[1:]), held, tokens)


def whole(pieces: RankPieces, shape: Sequence[int], truth: Tensor | None = None) -> Assembly:
    assembly = assemble(pieces, shape, truth)
    require_coverage(assembly.copies)
    return assembly
