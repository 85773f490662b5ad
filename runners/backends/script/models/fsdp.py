"""Where FSDP1 and FSDP2 keep a parameter's shard, and what they cast it to. Neither has public getters."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._flat_param import FlatParamHandle

from runners.backends.script.wrapping import around
from runners.observe.pieces import Piece, flat_mask

_FLAT_HANDLES: weakref.WeakSet[FlatParamHandle] = weakref.WeakSet()


@dataclass(frozen=True)
class Shard:
    """One parameter under FSDP."""

    parameter: nn.Parameter  # what the optimizer holds. Under FSDP1, several may share one
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # of the forward pass, if that is another
    is_split: bool
    # Under FSDP1: where its elements lie in `parameter`, and which of its own they are, both flattened.
    run: tuple[int, int, int] | None = None  # the two starts, and the length

    def own_part(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """From the pieces of `parameter`, or of its gradient."""
        if not self.run:
            yield from pieces
            return
        in_flat, in_own, length = self.run
        for piece in pieces if length else ():
            values = piece.tensor.new_zeros(math.prod(self.shape))
            values[in_own : in_own + length] = piece.tensor.flatten()[in_flat : in_flat + length]
            values = values.view(self.shape)
            yield Piece(piece.name, values, held=flat_mask(values, in_own, in_own + length))


def watch_flat_parameters() -> None:
    @around("__init__", FlatParamHandle)
    def see_handle(original: Callable[..., None], handle: FlatParamHandle, *rest: Any, **more: Any) -> None:
        original(handle, *rest, **more)
        _FLAT_HANDLES.add(handle)


def find_shards(modules: Iterable[nn.Module]) -> dict[tuple[nn.Module, str], Shard]:
    """By the module that owns the parameter, and its name there. It leaves any gathered weight gathered."""
    return dict((*_of_fsdp1(), *_of_fsdp2(modules)))


def _of_fsdp1() -> Iterator[tuple[tuple[nn.Module, str], Shard]]:
    for handle in _FLAT_HANDLES:
        flat, shards = handle.flat_param, {}
        for number, (owner, part) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
            # With use_orig_params, each parameter is a view of its own part of the flat one.
            parameter, start = (flat._params[number], 0) if flat._params else (flat, part.offset_in_shard)
            run = (start, part.intra_param_start_idx, part.numel_in_shard) if part.in_shard else (0, 0, 0)
            dtype, is_split = handle._fwd_bwd_param_dtype, handle.uses_sharded_strategy
            shard = Shard(parameter, tuple(flat._shapes[number]), dtype, is_split, run)
            shards[owner.module, owner.param_name] = shard
        for tied in flat._shared_param_infos:
            shards[tied.module, tied.param_name] = shards[tied.prim_module, tied.prim_param_name]
        yield from shards.items()


def _of_fsdp2(modules: Iterable[nn.Module]) -> Iterator[tuple[tuple[nn.Module, str], Shard]]:
    for state in (module._get_fsdp_state() for module in modules if isinstance(module, FSDPModule)):
        # Older releases of torch have one group for each module.
        for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
            for held in group.fsdp_params:
                parameter, owner = held.sharded_param, held._module_info
                is_split = held.mesh_info.shard_mesh_dim is not None
                shard = Shard(parameter, tuple(parameter.shape), state._mp_policy.param_dtype, is_split)
                yield (owner.module, owner.param_name), shard
                for place in zip(owner.shared_modules, owner.shared_param_names, strict=True):
                    yield place, shard
