"""The tensors of one phase on disk. Small ones lie end to end, and each large one has a file of its own.

safetensors takes longer for an entry than for a small tensor's bytes, and before 0.8 it copies all that goes
into one file.
"""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from runners.jobs import footprint

# The entry, the first element, whether it is one number, and the shape.
Place = tuple[str, int, bool, Sequence[int]]


class Packer:
    def __init__(self) -> None:
        self._parts: dict[str, list[Tensor]] = defaultdict(list)
        self._sizes = Counter[str]()

    def add(self, tensor: Tensor) -> Place:
        # A tensor that was expanded from one number has only zero strides. Only that number is stored.
        is_constant = not any(tensor.stride())
        values = (tensor[(0,) * tensor.ndim] if is_constant else tensor).reshape(-1).cpu()
        is_small = values.nbytes < footprint.FOOTPRINT.least_spilled_bytes
        key = str(values.dtype) if is_small else str(len(self._parts))
        place = key, self._sizes[key], is_constant, tensor.shape
        self._parts[key].append(values)
        self._sizes[key] += len(values)
        return place

    def save(self, path: Path, metadata: dict[str, str]) -> None:
        """`path` appears last, and whole."""
        for key in filter(str.isdigit, list(self._parts)):
            save_file({key: self._parts.pop(key)[0]}, _own_file(path, key))
        draft = path.with_suffix(".draft")
        save_file({key: torch.cat(parts) for key, parts in self._parts.items()}, draft, metadata)
        os.replace(draft, path)


class Unpacker:
    def __init__(self, path: Path) -> None:
        self._path, self._file = path, safe_open(path, "pt")
        self.metadata: dict[str, str] = self._file.metadata()
        self._entries: dict[str, Tensor] = {}  # views of mapped files, which cost no memory

    def get(self, place: Place) -> Tensor:
        key, first, is_constant, shape = place
        if key not in self._entries:
            file = safe_open(_own_file(self._path, key), "pt") if key.isdigit() else self._file
            self._entries[key] = file.get_tensor(key)
        entry = self._entries[key]
        return (
            entry[first].expand(shape) if is_constant else entry[first : first + math.prod(shape)].view(shape)
        )


def _own_file(path: Path, key: str) -> Path:
    return path.with_name(f"{path.name}.{key}")
