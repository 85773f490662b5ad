"""Finds each Megatron parameter's place in the Hugging Face model.

Megatron's sharded state dict says where a shard lies in its own global tensor, for every layout. This module
translates the names, reorders the query, key and value rows, and drops the vocabulary's padding.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor, nn

from runners.backends.protocol import Setup
from runners.models.families import FAMILIES
from runners.observe.pieces import Piece

# Sharded state dicts name each norm as part of the linear layer that Transformer Engine fuses it into.
_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}
_BLOCK_KEY = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.*)")


def checkpoint_metadata() -> dict[str, Any]:
    return {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "distrib_optim_sharding_type": "fully_reshardable",
        # This stops `ChainedOptimizer` from adding a `chained_N.` prefix to its keys, so that they are the
        # same with and without ep.
        "chained_optim_avoid_prefix": True,
    }


@dataclass(frozen=True)
class _Stretch:
    """A range of rows of a local Megatron parameter that maps to one contiguous block of an HF parameter."""

    rows: slice
    name: str
    offset: tuple[int, ...]
    transposed: bool
    is_expert: bool

    def cut(self, tensor: Tensor) -> Tensor:
        view = tensor[self.rows].t() if self.transposed else tensor[self.rows]
        return view[None] if self.is_expert else view


class ParameterMap:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._family = FAMILIES[setup.traits.model_type]
        self._stretches: dict[nn.Parameter, list[_Stretch]] = {}

    def add(self, parameters: Mapping[str, nn.Parameter], sharded_state: Mapping[str, Any]) -> None:
        """Locate the parameters. Both mappings are keyed by the parameters' names on this rank."""
        for name, parameter in parameters.items():
            entry = sharded_state[name]
            # A gated MLP's fused weight is a factory that builds two shards: the gate rows, then the up rows.
            parts = entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]
            self._stretches[parameter], first_row = [], 0
            for part in parts:
                self._stretches[parameter] += self._locate(part, first_row)
                first_row += part.local_shape[0]

    def pieces(self, read: Callable[[nn.Parameter], tuple[Tensor, Tensor | None] | None]) -> Iterator[Piece]:
        """`read` gives a tensor of the parameter's shape, and a mask of the elements that this rank holds."""
        for parameter, stretches in self._stretches.items():
            if found := read(parameter):
                tensor, held = found
                for stretch in stretches:
                    mask = None if held is None else stretch.cut(held)
                    yield Piece(stretch.name, stretch.cut(tensor), stretch.offset, mask)

    @torch.no_grad()
    def load_source(self) -> None:
        for parameter in self._stretches:
            # The source has no values for the rows that pad the vocabulary, so they stay zero.
            parameter.zero_()
        for piece in self.pieces(lambda parameter: (parameter, None)):
            self._setup.source.fill(piece)

    def _locate(self, shard: ShardedTensor, first_local_row: int) -> Iterator[_Stretch]:
        outer = list(shard.global_offset[: shard.prepend_axis_num])  # the layer, then the expert
        first, *columns = shard.global_offset[shard.prepend_axis_num :]
        names, module = self._hf_names(shard.key, outer)
        if not names:
            # The HF model has no such parameter. It keeps Megatron's name, so that the judge reports it.
            yield _Stretch(slice(None), shard.key, (), False, False)
            return
        transposed = self._family.transposed and module in self._family.block and bool(columns)
        sizes = [self._setup.source.shapes[name][len(outer) + transposed] for name in names]
        for start, name, hf_start, size in self._row_map(module, names, sizes):
            low, high = max(start, first), min(start + size, first + shard.local_shape[0])
            if low < high:
                rows = slice(first_local_row + low - first, first_local_row + high - first)
                offset = (hf_start + low - start, *columns)
                yield _Stretch(
                    rows, name, (*outer, *(offset[::-1] if transposed else offset)), transposed, bool(outer)
                )

    def _hf_names(self, key: str, outer: list[int]) -> tuple[list[str], str]:
        """Return the names of the HF parameters that Megatron stacks under `key`, and Megatron's module name.

        If the layer number is not in the key, it is popped from `outer`, which leaves only an expert's index.
        """
        prefix, table = "", self._family.outer
        if match := _BLOCK_KEY.fullmatch(key):
            layer = int(match[1]) if match[1] else outer.pop(0)
            prefix, table, key = f"{self._setup.traits.anatomy.blocks}.{layer}.", self._family.block, match[2]
        for fused, plain in _FUSED_NORMS.items():
            key = key.replace(fused, plain)
        module, _, kind = key.rpartition(".")
        suffix = "" if outer else f".{kind}"
        names = [f"{prefix}{name}{suffix}" for name in table.get(module, ())]
        canonical = self._setup.source.canonical
        return [canonical[name] for name in names] if all(name in canonical for name in names) else [], module

    def _row_map(
        self, module: str, names: list[str], sizes: list[int]
    ) -> Iterator[tuple[int, str, int, int]]:
        """(Megatron's first row, HF parameter, its first row, number of rows), over the global tensor."""
        traits = self._setup.traits
        parts = [(name, 0, size) for name, size in zip(names, sizes, strict=True)]
        num_groups = 1
        if module == "self_attention.linear_qkv":
            # Megatron keeps each KV head beside its queries: q q k v, q q k v, ...
            num_groups = traits.num_kv_heads
            if len(parts) == 1:
                queries, keys = traits.num_heads * traits.head_size, traits.num_kv_heads * traits.head_size
                parts = [(names[0], 0, queries), (names[0], queries, keys), (names[0], queries + keys, keys)]
        row = 0
        for group in range(num_groups):
            for name, start, size in parts:
                yield row, name, start + group * (size // num_groups), size // num_groups
                row += size // num_groups
