"""The floor of a 16-bit gradient at clamps and ReLUs.

Too many values lie within 16-bit rounding of a kink to follow each, and a few of them weigh far more than the
rest. A floor that crossed only where its own rounding took it would often miss one that a correct cell
crosses. So the floor crosses each by the square root of its chance of being crossed, which makes its squared
error the mean over all correct runs.
"""

from collections import defaultdict, deque
from dataclasses import replace

import torch
from torch import Tensor

from runners.judge.floors.kinks import AtKinks, KinkedCall

# An engine's rounding is taken to reach this many times as far as the floor's own.
_REACH = 2

_Key = tuple[tuple[float, ...], tuple[int, ...]]


def _key(call: KinkedCall) -> _Key:
    """What pairs the floor's calls with the truth's. Order cannot, as a model may clamp in fp16 alone."""
    return call.bounds, tuple(call.inputs.shape)


class TrueKinks(AtKinks):
    """Keeps the truth's inputs to each clamp and ReLU."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: dict[_Key, deque[KinkedCall]] = defaultdict(deque)
        self._binding: set[tuple[float, ...]] = set()

    def visit(self, call: KinkedCall) -> None:
        if call.bounds:
            self._calls[_key(call)].append(replace(call, inputs=call.inputs.float()))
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
        waiting = self._true_calls.get(_key(call))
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
