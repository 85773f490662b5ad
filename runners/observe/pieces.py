"""A part of a tensor of the Hugging Face model, with its place in the whole."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from runners.declared.phases import Kind

__all__ = ["Kind", "Piece", "box", "flat_mask"]


@dataclass(frozen=True)
class Piece:
    name: str
    tensor: Tensor
    offset: tuple[int, ...] = ()  # of the first element, in each dimension; missing ones are 0
    # A mask of the elements that this rank holds, for shards of a flattened tensor. None means all of them.
    held: Tensor | None = None
    tokens: Tensor | None = None  # for activations: each row's token index in the whole batch

    @property
    def start(self) -> tuple[int, ...]:
        return self.offset + (0,) * (self.tensor.ndim - len(self.offset))

    @property
    def end(self) -> list[int]:
        """The smallest shape that it fits."""
        ends = [start + size for start, size in zip(self.start, self.tensor.shape, strict=True)]
        return ends if self.tokens is None else [int(self.tokens.max()) + 1, *ends[1:]]

    @property
    def index(self) -> tuple[slice | Tensor, ...]:
        slices = box(self.start, self.tensor.shape)
        return slices if self.tokens is None else (self.tokens, *slices[1:])

    def fits(self, shape: Sequence[int]) -> bool:
        if self.tensor.ndim != len(shape) or len(self.offset) > len(shape) or min(self.start, default=0) < 0:
            return False
        return all(end <= size for end, size in zip(self.end, shape, strict=True))


def box(start: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))


def flat_mask(like: Tensor, start: int, stop: int) -> Tensor:
    """A mask shaped like `like` for a range of its flattened elements, which is how optimizers shard."""
    mask = like.new_zeros(like.numel(), dtype=bool)
    mask[start:stop] = True
    return mask.view(like.shape)
