"""How to make a script's optimizer again on one rank. It is pickled, with the script's own class in it.

The pickle calls the functions here in place of each parameter, process group and mesh.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

PARAMETERS: ContextVar[Mapping[str, Tensor]] = ContextVar("parameters")  # set while a blueprint is loaded


@dataclass(frozen=True)
class Placed:
    """How a DTensor lies on its mesh."""

    mesh_names: tuple[str, ...] | None
    sharded_dims: tuple[int | None, ...]  # one for each of the mesh's dimensions

    @classmethod
    def of(cls, tensor: DTensor) -> "Placed":
        dims = tuple(getattr(placement, "dim", None) for placement in tensor.placements)
        return cls(tensor.device_mesh.mesh_dim_names, dims)

    def on_one_rank(self, whole: Tensor) -> Tensor:
        """A class that was written for DTensors may take nothing else."""
        mesh = mesh_of_one(whole.device.type, len(self.sharded_dims), self.mesh_names)
        placements = [Replicate() if dim is None else Shard(dim) for dim in self.sharded_dims]
        return DTensor.from_local(whole, mesh, placements)


@dataclass(frozen=True)
class RecordedState:
    """Stands for a tensor of the optimizer's state whose pieces are in the trace."""

    dtype: torch.dtype
    is_distributed: bool


@dataclass(frozen=True)
class Blueprint:
    kind: type
    arguments: list[Any]
    options: dict[str, Any]
    groups: list[dict[str, Any]]  # with this step's settings
    attributes: dict[str, Any]  # its plain ones
    state: dict[str, dict[str, Any]]  # by parameter, and only before the first step
    rank: int | None  # None: the script has no process group


def parameter(name: str) -> Tensor:
    return PARAMETERS.get()[name]


def same(value: Any) -> Any:
    return value


def group_of_one() -> Any:
    if not dist.is_initialized():
        transport = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(transport, store=dist.HashStore(), rank=0, world_size=1)
    return dist.group.WORLD


@cache
def mesh_of_one(device: str, num_dims: int, names: tuple[str, ...] | None) -> DeviceMesh:
    group_of_one()
    return DeviceMesh(device, torch.zeros((1,) * num_dims, dtype=torch.int), mesh_dim_names=names)
