"""Clamps and ReLUs have kinks, at which the gradient jumps. Either side of one is right.

A value within fp32's rounding of a kink falls on one side in one correct run and on the other in the next,
and that alone moves the gradient by thousands of floors. So the reference works out what crossing each such
kink changes, and the truth takes the side that the cell took.

Too many values lie within 16-bit rounding of a kink to follow each, and a few weigh far more than the rest. A
floor that crossed only where its own rounding took it would often miss one that a correct cell crosses. So it
crosses each by the square root of that one's chance, which makes its squared error the mean of correct runs.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from runners.judge.assemble import Malformed

_Place = tuple[int, int]  # the number of a call, and a flat index into its input
_Key = tuple[tuple[float, ...], tuple[int, ...]]  # a call's bounds, and the shape of its input
_RELUS = (F.relu, torch.relu, Tensor.relu)
_CLAMPS = (torch.clamp, torch.clip, Tensor.clamp, Tensor.clip)
_NEAR = 5e-6  # of the RMS of a call's input; about ten times fp32's error there
_MOST_FOLLOWED = 12  # each costs a backward pass
_MANY = 200  # with more, the floor crosses some too, and so measures their effect
_REACH = 2  # an engine's 16-bit rounding is taken to reach this many times as far as the floor's own


@dataclass(frozen=True)
class KinkedCall:
    inputs: Tensor  # outside autograd's graph
    bounds: tuple[float, ...]
    passes: Tensor  # a mask like `inputs`, of where the gradient passes

    @property
    def key(self) -> _Key:
        """What pairs the floor's calls with the truth's. Order cannot: a model may clamp in fp16 alone."""
        return self.bounds, tuple(self.inputs.shape)


class AtKinks(TorchFunctionMode):
    """Shows `visit` each clamp and ReLU that a gradient will go through."""

    def visit(self, call: KinkedCall) -> Tensor | None:
        """The share of the gradient that is to pass at each value, or None to leave the call as it is."""
        raise NotImplementedError

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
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


class TrueKinks(AtKinks):
    """Keeps the truth's inputs to each clamp and ReLU."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: dict[_Key, deque[KinkedCall]] = defaultdict(deque)
        self._binding: set[tuple[float, ...]] = set()

    def visit(self, call: KinkedCall) -> None:
        if call.bounds:
            self._calls[call.key].append(replace(call, inputs=call.inputs.float()))
            if not call.passes.all():
                self._binding.add(call.bounds)

    def blur(self) -> "BlurredKinks | None":
        """The mode for a run of the floor. It skips clamps that never bind, which are only guards."""
        binding = {key: calls.copy() for key, calls in self._calls.items() if key[0] in self._binding}
        return BlurredKinks(binding) if binding else None


class BlurredKinks(AtKinks):
    def __init__(self, true_calls: dict[_Key, deque[KinkedCall]]) -> None:
        super().__init__()
        self._true_calls = true_calls

    def visit(self, call: KinkedCall) -> Tensor | None:
        waiting = self._true_calls.get(call.key)
        if not waiting:
            return None
        true = waiting.popleft()
        error = (call.inputs.float() - true.inputs).square().mean().sqrt()
        if not 0 < error < torch.inf:
            return None
        chances = torch.zeros_like(true.inputs)
        for bound in call.bounds:
            # A value beside a large bound is rounded more coarsely than the usual one.
            spread = _REACH * error.clamp(min=abs(bound) * torch.finfo(call.inputs.dtype).eps / 2)
            distances = (true.inputs - bound).abs()
            chances += torch.special.ndtr(-distances / spread) * (distances > 0)
        return torch.where(true.passes, 1 - chances.sqrt(), chances.sqrt())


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
