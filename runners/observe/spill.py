"""Tensors that may be too large for memory, and arithmetic on them a few rows at a time."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from types import EllipsisType

import torch
from torch import Tensor

from runners.jobs import footprint
from runners.observe.buffers import Buffers

_BUFFERS = Buffers()


def spill_into(folder: Path) -> None:
    _BUFFERS.folder = folder


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _BUFFERS.empty(shape, dtype)


def zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return empty(shape, dtype).zero_()


def keep(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous copy on the CPU."""
    return empty(tensor.shape, dtype or tensor.dtype).copy_(tensor.detach())


def parts(shape: Sequence[int]) -> list[slice] | list[EllipsisType]:
    """Indices that cover a tensor, each of a few whole rows."""
    size, most = math.prod(shape), footprint.FOOTPRINT.elements_at_once
    if size <= most or len(shape) < 2:
        return [...]
    num_rows = max(1, most * shape[0] // size)
    return [slice(first, first + num_rows) for first in range(0, shape[0], num_rows)]


def elementwise(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    first, *others = parts(tensors[0].shape)
    head = function(*(tensor[first] for tensor in tensors))
    if not others:
        return head if head.nbytes < footprint.FOOTPRINT.least_spilled_bytes else keep(head)
    result = empty(tensors[0].shape, head.dtype)
    result[first] = head
    for rows in others:
        result[rows] = function(*(tensor[rows] for tensor in tensors))
    return result


def difference(one: Tensor, other: Tensor) -> Tensor:
    """In fp64."""
    result = empty(one.shape, torch.float64)
    for rows in parts(one.shape):
        result[rows].copy_(one[rows]).sub_(other[rows])
    return result


def each_part(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """The one number that the function gives for each part. As a tensor, whose `max` keeps a NaN."""
    return torch.stack([function(*(tensor[rows] for tensor in tensors)) for rows in parts(tensors[0].shape)])


def largest_difference(one: Tensor, other: Tensor) -> float:
    return each_part(lambda a, b: (a.double() - b.double()).abs_().max(), one, other).max().item()


def exact_norm(tensor: Tensor) -> float:
    return each_part(lambda rows: torch.linalg.vector_norm(rows, dtype=torch.float64), tensor).norm().item()


def dot(left: Tensor, right: Tensor) -> float:
    products = each_part(lambda a, b: torch.dot(a.double().flatten(), b.double().flatten()), left, right)
    return products.sum().item()


def is_finite(tensor: Tensor) -> bool:
    return bool(each_part(lambda rows: rows.abs().max(), tensor).isfinite().all())
