"""The memory of large tensors, which is used again once a tensor is freed.

Past a budget, a new buffer is a file with no name. The kernel caches it while there is room, and frees it
with the buffer, however the job ends. A fresh page costs more than all the arithmetic that is done on it.
"""

import ctypes
import math
import mmap
import os
import tempfile
import weakref
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from runners.jobs import footprint

_HUGE_PAGE = 2 << 20
_LIBC = ctypes.CDLL(None)
_SLACK = 1.5  # how much larger than its tensor a buffer may be, since logits differ in length


class Buffers:
    def __init__(self) -> None:
        self.folder: Path | None = None  # not TMPDIR, which is often memory itself
        self._bytes_in_memory = 0
        self._freed: deque[Tensor] = deque()  # a finalizer adds to it, in any thread and at any moment
        self._idle: dict[int, list[Tensor]] = {}  # by size; the one that was used last comes last

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        num_bytes = math.prod(shape) * dtype.itemsize
        if num_bytes < footprint.FOOTPRINT.least_spilled_bytes:
            return torch.empty(shape, dtype=dtype, device="cpu")
        buffer = self._take(num_bytes)
        # The array lives as long as any view of the tensor does.
        array = buffer[:num_bytes].numpy()
        weakref.finalize(array, self._freed.append, buffer)
        return torch.frombuffer(array, dtype=dtype).view(shape)

    def _take(self, num_bytes: int) -> Tensor:
        while self._freed:
            buffer = self._freed.popleft()
            self._idle.setdefault(len(buffer), []).append(buffer)
        if sizes := [size for size, idle in self._idle.items() if idle and 1 <= size / num_bytes <= _SLACK]:
            self._idle[min(sizes)] = fitting = self._idle.pop(min(sizes))
            return fitting.pop()
        self._drop_oldest()
        if self._bytes_in_memory + num_bytes > footprint.FOOTPRINT.kept_bytes:
            return self._map_file(num_bytes)
        buffer = torch.empty(num_bytes, dtype=torch.uint8, device="cpu")
        self._book(num_bytes)
        weakref.finalize(buffer.untyped_storage(), self._book, -num_bytes)
        return buffer

    def _book(self, num_bytes: int) -> None:
        self._bytes_in_memory += num_bytes

    def _drop_oldest(self) -> None:
        excess = sum(size * len(idle) for size, idle in self._idle.items()) - footprint.FOOTPRINT.idle_bytes
        for size, idle in self._idle.items():
            while idle and excess > 0:
                idle.pop()
                excess -= size

    def _map_file(self, num_bytes: int) -> Tensor:
        size = num_bytes if num_bytes < _HUGE_PAGE // 2 else num_bytes + -num_bytes % _HUGE_PAGE
        with tempfile.NamedTemporaryFile(dir=self.folder, prefix=".spill") as file:
            # On a full disk this raises, where a later write to the mapping would kill the job with SIGBUS.
            os.posix_fallocate(file.fileno(), 0, size)
            # torch keeps no descriptor open, where Python's `mmap` would hold one for each tensor.
            buffer = torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8)
        if advice := getattr(mmap, "MADV_HUGEPAGE", None):  # a file system that has none goes on without
            _LIBC.madvise(ctypes.c_void_p(buffer.data_ptr()), ctypes.c_size_t(size), advice)
        return buffer[:num_bytes]
