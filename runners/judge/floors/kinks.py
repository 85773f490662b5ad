"""Clamps and ReLUs have kinks, at which the gradient jumps. Either side of one is right.

A value within fp32's rounding of a kink falls on one side in one correct run and on the other in the next,
and that alone moves the gradient by thousands of floors. So the reference works out what crossing each such
kink changes, and the truth takes the side that the cell took. For 16 bits, see `blurred_kinks.py`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from runners.judge.assemble import Malformed

_Place = tuple[int, int]  # the number of a call, and a flat index into its input
_RELUS = (F.relu, torch.relu, Tensor.relu)
_CLAMPS = (torch.clamp, torch.clip, Tensor.clamp, Tensor.clip)
_NEAR = 5e-6  # of the RMS of a call's input; about ten times fp32's error there
_MOST_FOLLOWED = 12  # each costs a backward pass
_MANY = 200  # with more, the floor crosses some too, and so measures their effect


@dataclass(frozen=True)
class KinkedCall:
    inputs: Tensor  # outside autograd's graph
    bounds: tuple[float, ...]
    passes: Tensor  # a mask like `inputs`, of where the gradient passes


class AtKinks(TorchFunctionMode):
    """Shows `visit` each clamp and ReLU that a gradient will go through."""

    def visit(self, call: KinkedCall) -> Tensor | None:
        """The share of the gradient that is to pass at each value, or None to leave the call as it is."""
        raise NotImplementedError

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function not in (*_RELUS, *_CLAMPS) or not (args[0].requires_grad and args[0].numel()):
            return function(*args, **kwargs)
        values, is_relu = args[0], function in _RELUS
        given = [0.0] if is_relu else [*args[1:], kwargs.get("min"), kwargs.get("max")]
        bounds = tuple(bound for bound in given if isinstance(bound, int | float) and math.isfinite(bound))
        inputs = values.detach().clone()  # a ReLU may work in place
        result = function(inputs.clone(), *args[1:], **kwargs).detach()
        shares = self.visit(KinkedCall(inputs, bounds, inputs > 0 if is_relu else result == inputs))
        if shares is None:
            return function(*args, **kwargs)
        return result + (values - inputs) * shares.to(values.dtype)


class Kinks(AtKinks):
    """Finds the values that lie on a kink, and sets whether the gradient passes at those in `sides`."""

    def __init__(self, sides: Mapping[_Place, bool] | None = None) -> None:
        super().__init__()
        self._sides = sides or {}
        self._near: list[tuple[float, _Place, bool]] = []
        self._num_calls = 0

    def doubtful_sides(self) -> dict[_Place, bool]:
        """For the values nearest to a kink, whether the gradient passed."""
        nearest = sorted(self._near)[:_MOST_FOLLOWED] if len(self._near) <= _MANY else []
        return {place: passes for _, place, passes in nearest}

    def visit(self, call: KinkedCall) -> Tensor | None:
        number = self._num_calls
        passes = call.passes.flatten()
        self._num_calls += 1
        for bound in call.bounds:
            distances = ((call.inputs - bound).abs() / call.inputs.square().mean().sqrt()).flatten()
            for index in ((distances > 0) & (distances < _NEAR)).nonzero()[: _MANY + 1, 0].tolist():
                self._near.append((distances[index].item(), (number, index), bool(passes[index])))
        forced = {index: side for (in_call, index), side in self._sides.items() if in_call == number}
        if not forced:
            return None
        passes[list(forced)] = torch.tensor(list(forced.values()), device=passes.device)
        return passes.view(call.inputs.shape)


def across_kinks(
    expected: Callable[[str], Tensor],
    read: Callable[[str, Tensor], Tensor],
    effects: Sequence[Mapping[str, Tensor]],
) -> Callable[[str], Tensor]:
    """The expected gradient, with the whole effect of each kink that the cell's gradient has crossed."""
    if not effects:
        return expected
    # Fit the cell's error as a sum of the effects, by least squares.
    along = torch.zeros(len(effects), dtype=torch.float64)
    gram = torch.zeros(len(effects), len(effects), dtype=torch.float64)
    for name in effects[0]:
        with suppress(Malformed):  # its own comparison reports that
            truth = expected(name)
            directions = torch.stack([effect[name].flatten() for effect in effects])
            along += directions @ (read(name, truth) - truth).flatten()
            gram += directions @ directions.T
    fit = torch.linalg.pinv(gram, hermitian=True) @ along
    # -1 is allowed: the expected gradient may be another run's, which crossed a kink that this one did not.
    crossings = list(zip(fit.nan_to_num().round().clamp(-1, 1).tolist(), effects, strict=True))
    return lambda name: expected(name) + sum(sign * effect[name] for sign, effect in crossings)
