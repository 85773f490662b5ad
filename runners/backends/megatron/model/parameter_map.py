"""Finds each Megatron parameter's place in the Hugging Face model.

Megatron's sharded state dict says where a shard lies in its own global tensor, for every layout. This module
translates the names, reorders the query, key and value rows, and drops the vocabulary's padding.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor, nn

from runners.backends.megatron.families import FAMILIES
from runners.errors import UsageError
from runners.models.checkpoint.source import Source
from runners.observe.pieces import Piece
from runners.traits import Traits

_BLOCK_KEY = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.*)")
# The local spec names each norm as part of the linear layer that Transformer Engine fuses it into.
# That engine's own spec does so only where it really fuses the norm, which it cannot do before a router.
_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}
_Run = tuple[str, int, int]  # an HF parameter, its first row and the number of rows


def unfused_key(key: str) -> str:
    """One name for a norm's tensor, whichever layer spec saved it."""
    for fused, plain in _FUSED_NORMS.items():
        key = key.replace(fused, plain)
    return key


def checkpoint_metadata() -> dict[str, Any]:
    return {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "distrib_optim_sharding_type": "fully_reshardable",
        # This stops `ChainedOptimizer` from adding a `chained_N.` prefix to its keys, so that they are the
        # same with and without ep.
        "chained_optim_avoid_prefix": True,
    }


def model_state(chunks: list[nn.Module], metadata: dict[str, Any]) -> dict[str, Any]:
    return {f"model{i}": chunk.sharded_state_dict(metadata=metadata) for i, chunk in enumerate(chunks)}


@dataclass(frozen=True)
class _Stretch:
    """A range of rows of a local Megatron parameter that maps to one contiguous block of an HF parameter."""

    rows: slice
    name: str
    offset: tuple[int, ...]
    transposed: bool
    is_expert: bool
    alternates: bool = False  # the rows' two halves, the gate's and the up projection's, take turns in HF

    def cut(self, tensor: Tensor) -> Tensor:
        """A view, unless the halves alternate."""
        view = tensor[self.rows]
        view = self._paired(view).flatten(0, 1) if self.alternates else view
        view = view.t() if self.transposed else view
        return view[None] if self.is_expert else view

    def put_back(self, tensor: Tensor, cut: Tensor) -> None:
        if self.alternates:
            self._paired(tensor).copy_(cut[0].t().unflatten(0, (-1, 2)))

    @staticmethod
    def _paired(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (2, -1)).transpose(0, 1)


class ParameterMap:
    def __init__(self, traits: Traits, source: Source) -> None:
        self._traits, self._source = traits, source
        self._family = FAMILIES[traits.model_type]
        self._stretches: dict[Tensor, list[_Stretch]] = {}
        self._buffers: dict[Tensor, list[_Stretch]] = {}

    def add(self, module: nn.Module, sharded_state: Mapping[str, Any], prefix: str = "") -> None:
        """Locate the module's tensors. `sharded_state` has their names on this rank, after `prefix`."""
        for name, parameter in module.named_parameters(prefix):
            self._stretches[parameter] = self._find(sharded_state[name])
        for name, buffer in module.named_buffers(prefix):
            found = self._find(sharded_state[name]) if name in sharded_state else None
            # Megatron may keep buffers for its own bookkeeping, which the Hugging Face model has not.
            if found and found[0].name in self._source.buffers:
                self._buffers[buffer] = found

    def holders(self) -> dict[str, Any]:
        """For each HF parameter on this rank, a Megatron parameter that holds some of it."""
        return {
            stretch.name: holder for holder, stretches in self._stretches.items() for stretch in stretches
        }

    def pieces(
        self, read: Callable[[Any], tuple[Tensor, Tensor | None] | None], with_buffers: bool = False
    ) -> Iterator[Piece]:
        """`read` gives a tensor of the parameter's shape, and a mask of the elements that this rank holds."""
        for parameter, stretches in (self._stretches | (self._buffers if with_buffers else {})).items():
            if found := read(parameter):
                tensor, held = found
                for stretch in stretches:
                    mask = None if held is None else stretch.cut(held)
                    yield Piece(stretch.name, stretch.cut(tensor), stretch.offset, mask)

    @torch.no_grad()
    def load_source(self, source: Source | None = None) -> None:
        for tensor, stretches in (self._stretches | self._buffers).items():
            # The source has no values for the rows that pad the vocabulary, so they stay zero.
            tensor.zero_()
            for stretch in stretches:
                piece = Piece(stretch.name, stretch.cut(tensor), stretch.offset)
                (source or self._source).fill(piece)
                stretch.put_back(tensor, piece.tensor)

    def freeze(self) -> None:
        """Freeze what the cell does not train."""
        described = self._traits.parameters
        for parameter, stretches in self._stretches.items():
            names = dict.fromkeys(stretch.name for stretch in stretches if stretch.name in described)
            frozen = [name for name in names if not described[name].trains]
            trained = [name for name in names if described[name].trains]
            if frozen and trained:
                raise UsageError(
                    f"Megatron keeps {frozen[0]} and {trained[0]} in one tensor. Freeze both or neither."
                )
            if frozen:
                parameter.requires_grad_(False)

    def _find(self, entry: Any) -> list[_Stretch]:
        # A fused weight is a factory that builds several shards, such as a gate's rows and then the up rows.
        parts = entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]
        stretches: list[_Stretch] = []
        first_row = 0
        for part in parts:
            stretches += self._locate(part, first_row)
            first_row += part.local_shape[0]
        if self._family.alternates_gate_and_up and len(parts) == 2 and stretches[0].is_expert:
            return [replace(stretches[0], rows=slice(None), alternates=True)]  # such experts are never split
        return stretches

    def _locate(self, shard: ShardedTensor, first_local_row: int) -> Iterator[_Stretch]:
        outer = list(shard.global_offset[: shard.prepend_axis_num])  # the layer, then the expert
        first, *columns = shard.global_offset[shard.prepend_axis_num :]
        names, module = self._hf_names(shard.key, outer)
        if not names:
            # The HF model has no such parameter. It keeps Megatron's name, so that the judge reports it.
            yield _Stretch(slice(None), shard.key, (), False, False)
            return
        family = self._family
        is_expert = bool(outer)
        is_in_out = family.transposed and module in family.block
        is_in_out |= family.alternates_gate_and_up and is_expert
        transposed = is_in_out and bool(columns)
        sizes = [self._source.tensors.get(name, (0,))[len(outer) + transposed] for name in names]
        for start, name, hf_start, size in self._row_map(module, names, sizes):
            low = max(start, first)
            high = min(start + size, first + shard.local_shape[0])
            if low < high:
                rows = slice(first_local_row + low - first, first_local_row + high - first)
                offset = (hf_start + low - start, *columns)
                hf_offset = offset[::-1] if transposed else offset
                yield _Stretch(rows, name, (*outer, *hf_offset), transposed, is_expert)

    def _hf_names(self, key: str, outer: list[int]) -> tuple[list[str], str]:
        """The names of the HF parameters that Megatron stacks under `key`, and the family's entry for it.

        If the layer number is not in the key, it is popped from `outer`, which leaves only an expert's index.
        """
        prefix = ""
        table = self._family.outer
        if match := _BLOCK_KEY.fullmatch(key):
            layer = int(match[1]) if match[1] else outer.pop(0)
            prefix = f"{self._traits.anatomy.blocks}.{layer}."
            table = self._family.block
            key = match[2]
        key = unfused_key(key)
        module, _, kind = key.rpartition(".")
        suffix = "" if outer else f".{kind}"
        names = [f"{prefix}{name}{suffix}" for name in table.get(module, ())]
        if key in self._family.tensors:
            names = [prefix + self._family.tensors[key]]
            module = key
        canonical = self._source.canonical
        return [canonical[name] for name in names] if all(name in canonical for name in names) else [], module

    def _row_map(
        self, module: str, names: list[str], sizes: list[int]
    ) -> Iterator[tuple[int, str, int, int]]:
        """(Megatron's first row, HF parameter, its first row, number of rows), over the global tensor."""
        runs: Iterable[_Run] = [(name, 0, size) for name, size in zip(names, sizes, strict=True)]
        if module == "self_attention.linear_qkv":
            runs = self._grouped_by_kv_head(names)
        elif module in self._family.rows:
            runs = [(names[0], *run) for run in self._family.rows[module](self._traits.config.values)]
        row = 0
        for name, start, size in runs:
            yield row, name, start, size
            row += size

    def _grouped_by_kv_head(self, names: list[str]) -> Iterator[_Run]:
        """Megatron keeps each KV head beside its queries and their gates, if any: q q g g k v, and again."""
        traits = self._traits
        size = traits.head_size
        per_group = traits.num_heads // traits.num_kv_heads
        query, key, value = names if len(names) == 3 else names * 3
        first_key = traits.num_heads * size if len(names) == 1 else 0
        first_value = first_key + traits.num_kv_heads * size if len(names) == 1 else 0
        for group in range(traits.num_kv_heads):
            heads = range(group * per_group, (group + 1) * per_group)
            if self._family.constants.get("attention_output_gate"):
                # HF has each head's gate right after its query.
                yield from ((query, 2 * head * size, size) for head in heads)
                yield from ((query, (2 * head + 1) * size, size) for head in heads)
            else:
                yield query, heads[0] * size, per_group * size
            yield key, first_key + group * size, size
            yield value, first_value + group * size, size
