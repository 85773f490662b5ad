"""Works out what a script's own optimizer class makes of whole tensors, on one rank.

That shows faults of sharding and of lost state, and none of the class itself. The floor comes from two more
runs, on gradients that are nudged in opposite directions, and with other random numbers.
"""

import base64
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from runners.base.pickles import loads
from runners.errors import summarize
from runners.judge.reference.optimizer import Prediction
from runners.observe import spill
from runners.recipe import CannotFollow
from runners.trace.blueprint import PARAMETERS, Blueprint, Placed, RecordedState, group_of_one
from runners.trace.update_record import OtherOptimizer

Tensors = Mapping[str, Tensor]
# Far above fp32's rounding, so that any sign which that could flip is flipped in one of the two runs.
_LEAST_NUDGE = 2.0**-16


class ClassReplay:
    def __init__(self, device: str, loaded: Mapping[str, Tensors]) -> None:
        """`loaded` is each parameter's state before the first step."""
        self._exact, *self._nudged = (_Run(device, loaded) for _ in range(3))
        self._arithmetic = _Arithmetic()
        self._num_steps = 0
        torch.manual_seed(0)  # so that the verdict on a class that draws random numbers repeats

    def predict(self, other: OtherOptimizer, weights: Tensors, gradients: Tensors) -> dict[str, Prediction]:
        self._num_steps += 1
        try:
            exact = self._exact.step(other, weights, gradients, self._arithmetic)
            size = max(_LEAST_NUDGE, self._arithmetic.rounding)
            nudged = [
                run.step(other, weights, _nudge(gradients, sign * size, self._num_steps), self._arithmetic)
                for run, sign in zip(self._nudged, (1, -1), strict=True)
            ]
        except Exception as error:
            what = f"the optimizer {other.class_name}, which on whole tensors on one rank raised"
            raise CannotFollow(f"{what} {summarize(error)[:200].rstrip('.')}") from None
        return {
            name: Prediction(
                update, max((run[name] for run in nudged), key=lambda own: own.dist(update).item())
            )
            for name, update in exact.items()
        }


def _nudge(gradients: Tensors, size: float, seed: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return {
        name: gradient * (1 + size * torch.randn(gradient.shape, generator=generator).sign())
        for name, gradient in gradients.items()
    }


class _Arithmetic(TorchDispatchMode):
    """Sees the coarsest dtype that the class computes in, and keeps the runs from sharing random numbers."""

    rounding = 0.0

    def __torch_dispatch__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = dict(options or {})
        if "generator" in options:
            options["generator"] = None
        result = function(*arguments, **options)
        for value in result if isinstance(result, list | tuple) else [result]:
            if isinstance(value, Tensor) and value.is_floating_point():
                self.rounding = max(self.rounding, torch.finfo(value.dtype).eps / 2)
        return result


class _Run:
    def __init__(self, device: str, loaded: Mapping[str, Tensors]) -> None:
        self._device, self._loaded = device, loaded
        self._parameters: dict[str, Tensor] = {}
        self._placed: Mapping[str, Placed] = {}
        self._optimizer: Any = None
        self._own_attributes: set[str] = set()

    def step(
        self, other: OtherOptimizer, weights: Tensors, gradients: Tensors, arithmetic: _Arithmetic
    ) -> dict[str, Tensor]:
        self._placed, pickled = loads(base64.b64decode(other.blueprint))
        for name in other.names:
            weight = self._like(name, weights[name])
            parameter = self._parameters.setdefault(name, torch.nn.Parameter(weight))
            _local(parameter).copy_(weights[name])
            parameter.grad = self._like(name, gradients[name]) if name in gradients else None
        PARAMETERS.set(self._parameters)
        # It is loaded for each step, since the class may read the script's globals, such as a step count.
        blueprint: Blueprint = loads(pickled)
        if self._optimizer is None:
            self._construct(blueprint)
        self._follow(blueprint)
        with arithmetic:
            self._optimizer.step()
        updates = {}
        for name, parameter in self._parameters.items():
            parameter.grad = None
            updates[name] = spill.keep(_local(parameter), torch.float64).sub_(weights[name])
        return updates

    def _like(self, name: str, whole: Tensor) -> Tensor:
        """A copy that is held as the parameter is."""
        copy = whole.to(self._device, copy=True)
        return self._placed[name].on_one_rank(copy) if name in self._placed else copy

    def _construct(self, blueprint: Blueprint) -> None:
        if blueprint.rank is not None:
            group_of_one()
        optimizer = self._optimizer = blueprint.kind(*blueprint.arguments, **blueprint.options)
        made = [group for group in optimizer.param_groups if group["params"]]
        if _members(made) == _members(blueprint.groups):
            optimizer.param_groups[:] = made
        else:  # the script has added groups, or their parameters came from a generator
            optimizer.param_groups.clear()
            for group in blueprint.groups:
                optimizer.add_param_group(dict(group))
        # Its rank and its number of ranks are 0 and 1 here, and must stay so.
        for key, own in vars(optimizer).items():
            if type(own) is int and (
                own == 1 or (own == 0 and blueprint.attributes.get(key) == blueprint.rank)
            ):
                self._own_attributes.add(key)
        for name, state in blueprint.state.items():
            # A run that loads nothing still needs the marks that say how to treat each parameter.
            for key, value in state.items():
                if name in self._loaded or isinstance(value, bool | str):
                    optimizer.state[self._parameters[name]][key] = self._state(name, key, value)

    def _state(self, name: str, key: str, value: Any) -> Any:
        if not isinstance(value, RecordedState):
            return value
        whole = self._loaded[name][key].to(self._device, value.dtype, copy=True)
        return self._like(name, whole) if value.is_distributed else whole

    def _follow(self, blueprint: Blueprint) -> None:
        """Takes over this step's settings."""
        for group, settings in zip(self._optimizer.param_groups, blueprint.groups, strict=True):
            group.update({key: value for key, value in settings.items() if key != "params"})
        attributes = blueprint.attributes.items()
        vars(self._optimizer).update(
            {key: value for key, value in attributes if key not in self._own_attributes}
        )


def _members(groups: list[dict[str, Any]]) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in groups]


def _local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
