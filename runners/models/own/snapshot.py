"""A copy of a model as a script has built it on one rank, without what distributes or compiles it."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from runners.base import pickles
from runners.models.own.calls import Call

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_STATE_HOOKS = ("_state_dict_", "_load_state_dict_")
_LIBRARIES = ("torch.distributed", "accelerate", "deepspeed", "runners")
_ADDED = ("__composable", "_compiled_call_impl", "_flat_param", "_original_forward", "_matrix", "ds_")
_ADDED_BY_ZERO = ("pre_bwd_fn", "post_bwd_fn", "_external_params", "_original_parameters", "_z3_")


@dataclass(frozen=True)
class Snapshot:
    model: nn.Module
    call: Call
    is_distributed: bool  # it may call collectives, on groups of one rank
    redirections: tuple[Callable[[], None], ...] = ()  # of devices, which its code needs in any process

    def save(self, file: Path, outermost: nn.Module) -> None:
        """`outermost` is the model inside all of its wrappers."""
        is_flat = FullyShardedDataParallel.fsdp_modules(outermost)
        with FullyShardedDataParallel.summon_full_params(outermost, False) if is_flat else nullcontext():
            file.write_bytes(pickles.dumps(self, _reduce))

    @staticmethod
    def load(file: Path) -> "Snapshot":
        with without_recomputation():  # for code that has imported the function by its name
            snapshot = pickles.loads(file.read_bytes())
        for redirect in snapshot.redirections:
            redirect()
        if snapshot.is_distributed:
            _world()
        return snapshot


def without_recomputation() -> AbstractContextManager[Any]:
    """It would run outside the mode that keeps the truth in fp64. It is also what is under test."""
    return patch("torch.utils.checkpoint.checkpoint", _call_once)


def _call_once(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    own = {"use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop"}
    return function(*arguments, **{name: value for name, value in options.items() if name not in own})


def _reduce(part: Any) -> Any:
    if isinstance(part, nn.Parameter):
        return nn.Parameter, (_plain(part).cpu().clone(), part.requires_grad)
    if isinstance(part, DTensor):
        return _same, (_plain(part),)
    if isinstance(part, DeviceMesh):
        return _mesh, (part.device_type, part.ndim, part.mesh_dim_names)
    if isinstance(part, dist.ProcessGroup):
        return _world, ()
    if not isinstance(part, nn.Module):
        return NotImplemented
    if inner := [child for name, child in part.named_children() if name in _WRAPPED]:
        return _same, (inner[0],)
    own_class = next(kind for kind in type(part).__mro__ if not issubclass(kind, FSDPModule))
    return _new, (own_class,), _own_state(part, own_class)


def _own_state(module: nn.Module, own_class: Any) -> dict[str, Any]:
    stored = own_class.__getstate__(module)  # Lightning leaves its trainer out
    state = {name: value for name, value in stored.items() if not name.startswith(_ADDED + _ADDED_BY_ZERO)}
    if "_original_forward" in vars(module):  # accelerate has put autocast around it
        del state["forward"]
    for name in _HOOKS:
        state[name] = OrderedDict(entry for entry in state[name].items() if not _is_of_a_library(entry[1]))
    state |= {name: OrderedDict() for name in state if name.startswith(_STATE_HOOKS)}
    state["_parameters"] = {name: held for name, held in module._parameters.items() if name != "_flat_param"}
    return state


def _is_of_a_library(hook: Any) -> bool:
    return getattr(getattr(hook, "func", hook), "__module__", "").startswith(_LIBRARIES)


def _plain(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _same(value: Any) -> Any:
    return value


def _new(kind: type[nn.Module]) -> nn.Module:
    return object.__new__(kind)


def _world() -> Any:
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return dist.group.WORLD


def _mesh(device_type: str, ndim: int, names: tuple[str, ...] | None) -> DeviceMesh:
    _world()
    return init_device_mesh(device_type, (1,) * ndim, mesh_dim_names=names)
