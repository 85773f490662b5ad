"""Under context parallelism, puts a microbatch's rows together from the parts that the ranks are given."""

import importlib
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from runners.backends.script.passes.exchange import Exchange
from runners.backends.script.passes.rows import Inputs
from runners.backends.script.wrapping import around
from runners.layout import Layout
from runners.recipe import CannotFollow

CONTEXT_DIMENSION = re.compile(r"cp|sp|context.*|seq.*|ulysses|ring")
_BY_POSITION = ("input_ids", "position_ids", "attention_mask")


class ContextParts:
    def __init__(self, layout: Layout, exchange: Exchange) -> None:
        self._layout, self._exchange = layout, exchange
        self._meshes: list[DeviceMesh] = []
        self._held: Tensor | None = None  # the positions that torch's own sharding last gave this rank
        if layout.cp > 1:
            self._hook_torch()

    def _hook_torch(self) -> None:
        @around("__init__", DeviceMesh)
        def see_mesh(original: Callable[..., None], mesh: DeviceMesh, *rest: Any, **more: Any) -> None:
            original(mesh, *rest, **more)
            self._meshes.append(mesh)

        # torch balances the load by giving each rank an early and a late part, and has no public getter.
        with suppress(ImportError):
            sharding = importlib.import_module(
                "torch.distributed.tensor.experimental._context_parallel._attention"
            )

            @around("_context_parallel_buffers", sharding)
            def see_positions(
                original: Any, mesh: Any, buffers: Any, dims: Any, *rest: Any, **more: Any
            ) -> Any:
                positions = torch.arange(buffers[0].shape[dims[0]], device=buffers[0].device)
                self._held = original(mesh, [positions], [0], *rest, **more)[0].cpu()
                return original(mesh, buffers, dims, *rest, **more)

    def inputs(self, named: Mapping[str, Any]) -> Inputs:
        """The whole rows, from the arguments that this rank's model is given."""
        if self._layout.cp == 1:
            return Inputs.of(named)
        ids = named["input_ids"]
        own = {
            name: named[name].expand_as(ids)
            for name in _BY_POSITION
            if isinstance(named.get(name), Tensor)
            and named[name].shape in (ids.shape, ids.shape[1:], ids[:1].shape)
        }
        self._exchange.post(
            f"part{dist.get_rank()}", own | ({} if self._held is None else {"held": self._held})
        )
        peers = self._peers()
        parts = [self._exchange.fetch(f"part{peer}") for peer in peers]
        if all(part["input_ids"].equal(parts[0]["input_ids"]) for part in parts):
            return Inputs.of(named)
        held = _positions(parts)
        order = torch.cat(held).argsort()
        whole = {name: torch.cat([part[name] for part in parts], dim=1)[:, order] for name in own}
        mask = named.get("attention_mask")
        if isinstance(mask, Tensor) and mask.shape == whole["input_ids"].shape:
            whole["attention_mask"] = mask
        return replace(Inputs.of(whole), held=held[peers.index(dist.get_rank())])

    def _peers(self) -> list[int]:
        if self._layout.cp == self._layout.num_ranks:
            return list(range(self._layout.cp))
        for mesh in self._meshes:
            for name in filter(CONTEXT_DIMENSION.fullmatch, mesh.mesh_dim_names or ()):
                if len(peers := dist.get_process_group_ranks(mesh.get_group(name))) == self._layout.cp:
                    return peers
        raise CannotFollow(
            "context parallelism beside another kind, unless a DeviceMesh has a dimension `cp`"
        )


def _positions(parts: list[dict[str, Tensor]]) -> list[Tensor]:
    """Where each part lies in the row: as torch or its position ids say, or else in the ranks' order."""
    lengths = [part["input_ids"].shape[1] for part in parts]
    everything = torch.arange(sum(lengths))
    for name in ("held", "position_ids"):
        if all(name in part for part in parts):
            said = [part[name].view(-1, part[name].shape[-1])[0].long() for part in parts]
            if torch.cat(said).sort().values.equal(everything):
                return said
    return list(everything.split(lengths))
