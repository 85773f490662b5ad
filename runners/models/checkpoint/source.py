"""Reads slices of a Hugging Face checkpoint, under the names that parameters have in memory."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import add, sub
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from runners.cell import Computation
from runners.errors import UsageError, first_few
from runners.models.checkpoint.drawn_head import drawn_head
from runners.models.checkpoint.files import TEXT_TOWER, weight_files
from runners.models.hf.adapters import adapter_weights
from runners.models.quantized.formats import scaled_weights
from runners.models.quantized.reading import Dequantized
from runners.notes import Note, not_tested
from runners.observe.pieces import Piece, box
from runners.parameters import ParameterSet

Shape = tuple[int, ...]
# Older releases of transformers saved these constants, which the model computes for itself.
_CONSTANTS = (".inv_freq", ".masked_bias", ".attn.bias", ".attention.bias")
# On disk each expert has its own matrices, and in memory they are stacked. This maps a name on disk to the
# stacked parameter, and to the half of an expert's rows that it fills.
_EXPERT_MATRICES = {
    "w1": ("gate_up_proj", 0),
    "w3": ("gate_up_proj", 1),
    "w2": ("down_proj", 0),
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
    "down_proj": ("down_proj", 0),
}
_EXPERT_KEY = re.compile(rf"(.*\.experts)\.(\d+)\.({'|'.join(_EXPERT_MATRICES)})\.weight")


@dataclass(frozen=True)
class _Tile:
    """One tensor on disk, and its place in a parameter."""

    data: Any
    start: tuple[int, ...]
    shape: tuple[int, ...]
    ndim: int  # on disk, where one expert's matrix has a dimension fewer than the stacked parameter


class Source:
    """A reader of a checkpoint. With no folder every weight is NaN, which is how ranks start a reload."""

    def __init__(
        self,
        folder: Path | None,
        parameters: ParameterSet,
        dtype: torch.dtype,
        adapter: Mapping[str, Tensor] | None = None,
        without: Collection[str] = (),
    ) -> None:
        """The checkpoint need not have the tensors in `without`, which are then not to be read."""
        self.folder = folder
        self.dtype = dtype
        self.shapes = parameters.shapes
        self.trained = parameters.trained
        self.adapter = adapter or {}
        self.buffers = {name: buffer.shape for name, buffer in parameters.buffers.items()}
        self.canonical = parameters.first_names | {name: name for name in self.buffers}
        self.unused: list[str] = []  # the stored tensors that the model has no place for
        self.holds_other_towers = False
        self.is_quantized = False
        described = {**parameters.parameters, **parameters.buffers}
        self._in_memory = {tensor.stored_as: name for name, tensor in described.items() if tensor.stored_as}
        dtype_name = str(dtype).removeprefix("torch.")
        self._in_fp32 = {name for name, tensor in described.items() if dtype_name in tensor.fp32_under}
        self._tied_copies: list[tuple[str, str, _Tile]] = []
        self._tiles: dict[str, list[_Tile]] = defaultdict(list)
        self._prefix = parameters.base_prefix
        if folder and not self.shapes.keys() <= set(without):
            self._index(folder, without)
        self.tensors = self.shapes | self.buffers

    def dtype_of(self, name: str, held_in: torch.dtype | None = None) -> torch.dtype:
        """The cell's dtype, or fp32 for a tensor that Hugging Face keeps so, such as a router's bias.

        Most engines cast all parameters, so one that is `held_in` the cell's dtype is compared in it.
        """
        is_cast = held_in == self.dtype and name in self.shapes
        return torch.float32 if name in self._in_fp32 and not is_cast else self.dtype

    def require_equal_ties(self) -> None:
        for name, alias, tile in self._tied_copies:
            if not self.read(name).equal(tile.data[:].to(self.dtype_of(name))):
                raise UsageError(
                    f"The config in {self.folder} ties {alias} to {name}, but the checkpoint stores "
                    "different values for them. Set tie_word_embeddings to false in its config.json, "
                    "or remove the stored head."
                )

    def piece(self, key: str, tensor: Tensor, untied: bool = False) -> Piece:
        """Wraps a whole tensor as a piece. `key` may be its name in memory or its name on disk.

        If `untied`, a tied weight's second name is not replaced by its first.
        """
        name, start, shape = self._place(key, tuple(tensor.shape))
        return Piece(name if untied else self.canonical.get(name, key), tensor.reshape(shape), start)

    def read(self, name: str, start: Sequence[int] = (), shape: Sequence[int] | None = None) -> Tensor:
        """A rectangular slice of a parameter or buffer, by default all of it, cast to its dtype."""
        values = torch.empty(self.tensors[name] if shape is None else shape, dtype=self.dtype_of(name))
        self.fill(Piece(name, values, tuple(start)))
        return values

    def with_masters(self, masters: Mapping[str, Tensor], name: str) -> Tensor:
        """A weight in its dtype: from its master if it has one, and else from the checkpoint."""
        return masters[name].to(self.dtype_of(name)) if name in masters else self.read(name)

    @torch.no_grad()
    def fill(self, piece: Piece) -> None:
        """Overwrite the piece's tensor with its part of the checkpoint."""
        if not self.folder:
            piece.tensor.fill_(math.nan)
        for tile in self._tiles[piece.name]:
            # The overlap of the piece and the tile, in the coordinates of the whole parameter.
            first = tuple(map(max, piece.start, tile.start))
            stop = map(min, map(add, piece.start, piece.tensor.shape), map(add, tile.start, tile.shape))
            size = tuple(map(sub, stop, first))
            if min(size, default=1) > 0:
                on_disk = box(tuple(map(sub, first, tile.start)), size)[-tile.ndim :]
                target = piece.tensor[box(tuple(map(sub, first, piece.start)), size)]
                target.copy_(tile.data[on_disk or ...].to(self.dtype_of(piece.name)))

    def _index(self, folder: Path, without: Collection[str]) -> None:
        stored = defaultdict(list)
        for name, values in self.adapter.items():
            stored[name].append(_Tile(values, (0,) * values.ndim, tuple(values.shape), values.ndim))
        for key, data in _stored_tensors(folder):
            name, start, shape = self._place(key, tuple(data.get_shape()))
            self.holds_other_towers |= key not in self.canonical and bool(TEXT_TOWER.match(key))
            self.is_quantized |= isinstance(data, Dequantized)
            stored[name].append(_Tile(data, start, shape, len(data.get_shape())))
            if name not in self.canonical and data.get_dtype().startswith(("F", "BF")):
                self.unused.append(key)
        for alias, name in self.canonical.items():
            if self._tiles[name]:
                self._tied_copies += [(name, alias, tile) for tile in stored[alias]]
            else:
                self._tiles[name] = stored[alias]
        # A buffer that is not stored keeps the value that the model's own code gives it.
        self.buffers = {name: shape for name, shape in self.buffers.items() if self._tiles[name]}
        for name, shape in (self.shapes | self.buffers).items():
            tiles = self._tiles[name]
            if name in without:
                continue
            if not tiles:
                raise UsageError(f"The checkpoint in {folder} has no {name}.")
            fits = all(Piece(name, torch.empty(t.shape, device="meta"), t.start).fits(shape) for t in tiles)
            if not fits or sum(math.prod(tile.shape) for tile in tiles) != math.prod(shape):
                raise UsageError(f"{name} in {folder} does not have the shape {shape} that its config gives.")

    def _place(self, key: str, shape: Shape) -> tuple[str, Shape, Shape]:
        """The parameter that a stored tensor belongs to, and its start and shape in there."""
        if name := self._name_in_memory(key):
            return name, (0,) * len(shape), shape
        if match := _EXPERT_KEY.fullmatch(key):
            parameter, half = _EXPERT_MATRICES[match[3]]
            # An expert with no gate has one matrix where others have two.
            for stacked, first_row in ((parameter, half * shape[0]), (match[3], 0)):
                if name := self._name_in_memory(f"{match[1]}.{stacked}"):
                    return name, (int(match[2]), first_row, 0), (1, *shape)
        return key, (0,) * len(shape), shape

    def _name_in_memory(self, key: str) -> str | None:
        bare = TEXT_TOWER.sub("", key)
        for name in (key, bare, f"{self._prefix}.{bare}"):
            if name in self.canonical or name in self._in_memory:
                return name if name in self.canonical else self._in_memory[name]
        return None


def _stored_tensors(folder: Path) -> Iterator[tuple[str, Any]]:
    """Each as a slice of safetensors. A quantized weight and its scales come as one."""
    paths, open_file = weight_files(folder), functools.cache(lambda path: safe_open(path, "pt"))
    scaled = scaled_weights(folder, paths)
    yield from ((weight.name, Dequantized(weight, open_file)) for weight in scaled)
    taken = {part.key for weight in scaled for part in (weight.values, weight.scales)}
    for file in map(open_file, paths):
        yield from ((key, file.get_slice(key)) for key in file.keys() if key not in taken)  # noqa: SIM118


def open_source(
    cell: Computation,
    folder: Path | None,
    adapter: Mapping[str, Tensor] | None = None,
    without: Collection[str] = (),
) -> Source:
    """A reader of `folder` in the cell's dtype. `adapter` replaces the adapter's initial values."""
    dtype = getattr(torch, cell.dtype.torch_name)
    adapter = adapter or adapter_weights(cell) | drawn_head(cell, folder)
    return Source(folder, cell.model.traits.parameters, dtype, adapter, without)


def unused_tensor_notes(name: str, source: Source) -> Iterator[Note]:
    """Both sides ignore what the model does not use, so no check can see it."""
    if unused := sorted(key for key in source.unused if not key.endswith(_CONSTANTS)):
        keys = first_few(unused, 3)
        yield not_tested(f"{name} stores tensors that its config does not use, so none was tested: {keys}.")
    if source.folder:
        for path in sorted(source.folder.glob("adapter_model.*")):
            yield not_tested(
                f"{name} has an adapter, {path.name}, that the model does not use, so it was not tested."
            )
