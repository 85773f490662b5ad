"""Compares the backward pass of a script's own model with finite differences of its forward pass, in fp64."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from runners.judge.reference.models.own_model import OwnModel, custom_backward_in_fp64

_STEPS = (1e-5, 1e-6, 1e-7)  # only the best counts, since any may cross a kink
_TOLERANCE = 1e-4
_JOINT_TOLERANCE = 1e-7  # past it, each parameter is tried alone
_ROUNDING = 1e-13  # of the sum that is differenced
_SHORT = 32


def wrong_gradient(truth: OwnModel, ids: Tensor, random: torch.Generator) -> tuple[str, str] | None:
    """The parameter nearest to a wrong backward pass, with the reason. `ids` are [rows, length].

    Each parameter costs two forward passes. So the whole rows, which show a fault between rows or distant
    positions, first get one try for all parameters.
    """
    if fault := _Slopes(truth, ids[:1, :_SHORT], random).first_wrong():
        return fault
    whole = _Slopes(truth, ids, random)
    return None if whole.agree(whole.directions, _JOINT_TOLERANCE) else whole.first_wrong()


class _Slopes:
    """Of a random weighted sum of the logits."""

    def __init__(self, truth: OwnModel, ids: Tensor, random: torch.Generator) -> None:
        def noise(like: Tensor) -> Tensor:
            return torch.randn(like.shape, generator=random, dtype=torch.float64).to(like.device)

        self._truth, self._ids = truth, ids
        self._trained = {name: held for name, held in truth.model.named_parameters() if held.requires_grad}
        logits = truth.logits(ids)
        self._factors = noise(logits)
        self._size = (logits * self._factors).detach().norm().item()
        with custom_backward_in_fp64():
            total = (logits * self._factors).sum()
            gradients = torch.autograd.grad(total, list(self._trained.values()), materialize_grads=True)
        self._gradients = dict(zip(self._trained, gradients, strict=True))
        # Along the gradient a wrong factor shows in full. The noise shows a part that it lacks.
        self.directions = {name: _unit(own) + _unit(noise(own)) for name, own in self._gradients.items()}

    def first_wrong(self) -> tuple[str, str] | None:
        """A wrong backward pass spoils the gradients of all that comes before it, so start at the head."""
        for name in reversed(sorted(self._trained, key=self._depth)):  # noqa: C413 (ties too are reversed)
            if not self.agree({name: self.directions[name]}, _TOLERANCE):
                gradient = self._gradients[name]
                slope = self._slope({name: _unit(gradient)}, _STEPS[1])
                ratio = gradient.norm().item() / slope if slope else 0.0
                return name, (
                    f"the model's backward pass is wrong: this gradient is {ratio:.3g} × a finite difference "
                    "in fp64. Look for a custom backward or a detach just after it"
                )
        return None

    def agree(self, directions: Mapping[str, Tensor], tolerance: float) -> bool:
        claimed = sum((self._gradients[name] * along).sum().item() for name, along in directions.items())
        return any(
            abs(self._slope(directions, step) - claimed)
            <= tolerance * abs(claimed) + _ROUNDING * self._size / step
            for step in _STEPS
        )

    @torch.no_grad()
    def _slope(self, directions: Mapping[str, Tensor], step: float) -> float:
        starts, sums = {name: self._trained[name].clone() for name in directions}, []
        for sign in (1, -1):
            for name, direction in directions.items():
                self._trained[name].copy_(starts[name] + sign * step * direction)
            sums.append((self._truth.logits(self._ids) * self._factors).sum().item())
        for name, start in starts.items():
            self._trained[name].copy_(start)
        return (sums[0] - sums[1]) / (2 * step)

    def _depth(self, name: str) -> float:
        anatomy = self._truth.spec.model.traits.anatomy
        layer = anatomy.layer_of(name)
        if layer is not None:
            return layer
        return math.inf if name.startswith((f"{anatomy.head}.", f"{anatomy.final_norm}.")) else -1


def _unit(tensor: Tensor) -> Tensor:
    return tensor / (tensor.norm() or 1.0)
