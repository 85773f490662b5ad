"""Stores small tensors end to end, since safetensors takes longer for an entry than for its bytes."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from runners import footprint
from runners.observe import spill

Place = tuple[
    str, int, bool, Sequence[int]
]  # the entry, the first element, whether it is one number, the shape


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

    def tensors(self) -> dict[str, Tensor]:
        entries = {
            key: parts[0] if len(parts) == 1 else torch.cat(parts) for key, parts in self._parts.items()
        }
        # Pieces may share a mask, and safetensors refuses entries that share memory.
        seen = Counter(each.untyped_storage().data_ptr() for each in entries.values())
        return {
            key: spill.keep(each) if seen[each.untyped_storage().data_ptr()] > 1 else each
            for key, each in entries.items()
        }


def unpack(entry: Callable[[str], Tensor], place: Place) -> Tensor:
    key, first, is_constant, shape = place
    if is_constant:
        return entry(key)[first].expand(shape)
    return entry(key)[first : first + math.prod(shape)].view(shape)
