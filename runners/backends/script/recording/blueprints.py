"""Pickles an optimizer for which the truth has no rule, so that the judge can run its class on one rank."""

import base64
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from runners.backends.script.steps.constructions import ARGUMENTS
from runners.backends.script.steps.stepping import StateTensor
from runners.base.pickles import dumps
from runners.errors import summarize
from runners.recipe import CannotFollow
from runners.trace import blueprint
from runners.trace.blueprint import Blueprint, Placed, RecordedState
from runners.trace.update_record import OtherOptimizer

Names = Mapping[Tensor, Sequence[str]]  # a flat or fused tensor has several
_NO_SETTINGS = {"param_names", "grad_scale", "found_inf"}  # the recorded gradients have no loss scale


@dataclass(frozen=True)
class _Named:
    """Is loaded as the judge's own tensor for this parameter."""

    name: str

    def __reduce__(self) -> Any:
        return blueprint.parameter, (self.name,)


class _NotTheModels(Exception):
    pass


def describe_other(
    optimizer: Any,
    groups: Sequence[tuple[Mapping[str, Any], Sequence[Tensor]]],
    names: Names,
    state: Mapping[str, Mapping[str, Any]],
) -> OtherOptimizer:
    """`groups` has the settings and the model's parameters of each."""
    kind = type(optimizer)
    own_names = [name for _, members in groups for member in members for name in names[member]]
    present = [
        _plain(settings) | {"params": _as_names(members, names)} for settings, members in groups if members
    ]
    held = {tensor for group in optimizer.param_groups for tensor in group["params"]}
    own = {member: names[member] for _, members in groups for member in members}
    placed = {
        own[member][0]: Placed.of(member) for member in own if isinstance(member, DTensor) and member in held
    }
    try:
        arguments, options = ARGUMENTS[optimizer]
        made = Blueprint(
            kind,
            [_argument(value, own, present) for value in arguments],
            {key: _argument(value, own, present) for key, value in options.items()},
            present,
            _plain(vars(optimizer)),
            {
                name: {key: _in_state(value) for key, value in of_one.items()}
                for name, of_one in state.items()
            },
            dist.get_rank() if dist.is_initialized() else None,
        )
        # The judge needs the placements to make the parameters, and those to load the rest.
        pickled = pickle.dumps((placed, dumps(made, lambda part: _reduce(part, own))))
    except Exception as error:
        why = error if isinstance(error, CannotFollow) else f"pickling it raised {summarize(error)[:200]}"
        raise CannotFollow(
            f"the optimizer {kind.__name__}, which cannot be run apart from the script: {why}"
        ) from None
    return OtherOptimizer(
        class_name=kind.__name__, names=own_names, blueprint=base64.b64encode(pickled).decode()
    )


def _as_names(tensors: Sequence[Tensor], names: Names) -> list[_Named]:
    return [_Named(name) for tensor in tensors for name in names.get(tensor, ())]


def _argument(value: Any, names: Names, present: list[dict[str, Any]]) -> Any:
    """The present parameters serve where the given ones are used up, or were swapped for others since."""
    try:
        return _with_names(value, names)
    except _NotTheModels:
        if isinstance(value, list | tuple) and isinstance(value[0], dict):
            return [group | {"params": list(group["params"])} for group in present]
        return [member for group in present for member in group["params"]]


def _with_names(value: Any, names: Names) -> Any:
    if isinstance(value, Iterator):
        raise _NotTheModels
    if type(value) is dict:
        return {key: _with_names(member, names) for key, member in value.items()}
    if type(value) not in (list, tuple):
        return value
    if not value or not all(isinstance(member, Tensor) and member.ndim for member in value):
        return type(value)(_with_names(member, names) for member in value)
    if named := _as_names(value, names):
        return named
    raise _NotTheModels


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings among them, which a schedule may change."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return bool(value) and all(map(is_plain, value))
        is_number = type(value) is Tensor and not value.ndim
        return is_number or value is None or isinstance(value, int | float | str)

    return {key: value for key, value in values.items() if key not in _NO_SETTINGS and is_plain(value)}


def _in_state(value: Any) -> Any:
    return RecordedState(value.dtype, value.is_distributed) if isinstance(value, StateTensor) else value


def _reduce(part: Any, names: Names) -> Any:
    if isinstance(part, Tensor) and len(names.get(part, ())) == 1:
        return blueprint.parameter, (names[part][0],)
    if isinstance(part, nn.Module | nn.Parameter | Optimizer):
        raise CannotFollow(f"its code or its arguments refer to a {type(part).__name__}")
    if isinstance(part, DTensor):
        return Placed.of(part).on_one_rank, (part.full_tensor(),)
    if isinstance(part, DeviceMesh):
        return blueprint.mesh_of_one, (part.device_type, part.ndim, part.mesh_dim_names)
    if isinstance(part, dist.ProcessGroup):
        return blueprint.group_of_one, ()
    # torch wraps `step` in a function that calls our hooks, and `torch.compile` holds its caches.
    is_wrapper = isinstance(part, FunctionType) and vars(part).keys() & {
        "hooked",
        "_torchdynamo_orig_callable",
    }
    if is_wrapper and hasattr(part, "__wrapped__"):
        return blueprint.same, (part.__wrapped__,)
    return NotImplemented
