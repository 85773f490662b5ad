"""Tensors that may be too large for memory, and arithmetic on them a few rows at a time.

Past a budget, a new tensor is backed by a file with no name. The kernel caches it while there is room, and
frees it with the tensor, however the job ends.
"""

import math
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from types import EllipsisType

import torch
from torch import Tensor

from runners.jobs import footprint


class _Store:
    folder: Path | None = None  # not TMPDIR, which is often memory itself
    bytes_held = 0

    @classmethod
    def book(cls, num_bytes: int) -> None:
        cls.bytes_held += num_bytes


def spill_into(folder: Path) -> None:
    _Store.folder = folder


def zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _allocate(shape, dtype, torch.zeros)


def keep(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous copy on the CPU."""
    kept = _allocate(tensor.shape, dtype or tensor.dtype, torch.empty)
    return kept.copy_(tensor.detach())


def _allocate(shape: Sequence[int], dtype: torch.dtype, in_memory: Callable[..., Tensor]) -> Tensor:
    num_bytes, limits = math.prod(shape) * dtype.itemsize, footprint.FOOTPRINT
    if num_bytes < limits.least_spilled_bytes:
        return in_memory(shape, dtype=dtype, device="cpu")
    if _Store.bytes_held + num_bytes <= limits.kept_bytes:
        tensor = in_memory(shape, dtype=dtype, device="cpu")
        _Store.book(num_bytes)
        weakref.finalize(tensor.untyped_storage(), _Store.book, -num_bytes)
        return tensor
    with tempfile.NamedTemporaryFile(dir=_Store.folder, prefix=".spill") as file:
        # On a full disk this raises, where a later write to the mapping would kill the job with SIGBUS.
        os.posix_fallocate(file.fileno(), 0, num_bytes)
        # torch keeps no descriptor open, where Python's `mmap` would hold one for each tensor.
        return torch.from_file(file.name, shared=True, size=math.prod(shape), dtype=dtype).view(shape)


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
    result = _allocate(tensors[0].shape, head.dtype, torch.empty)
    result[first] = head
    for rows in others:
        result[rows] = function(*(tensor[rows] for tensor in tensors))
    return result


def each_part(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """The one number that the function gives for each part. As a tensor, whose `max` keeps a NaN."""
    return torch.stack([function(*(tensor[rows] for tensor in tensors)) for rows in parts(tensors[0].shape)])


def largest_difference(one: Tensor, other: Tensor) -> float:
    return each_part(lambda a, b: (a.double() - b).abs_().max(), one, other).max().item()


def exact_norm(tensor: Tensor) -> float:
    return each_part(lambda rows: torch.linalg.vector_norm(rows, dtype=torch.float64), tensor).norm().item()


def dot(left: Tensor, right: Tensor) -> float:
    products = each_part(lambda a, b: torch.dot(a.double().flatten(), b.double().flatten()), left, right)
    return products.sum().item()


def is_finite(tensor: Tensor) -> bool:
    return bool(each_part(lambda rows: rows.isfinite().all(), tensor).all())
