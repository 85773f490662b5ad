"""Watches how a script clips its gradients: with torch's functions, or by hand."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad

from runners.backends.script.steps.by_hand import HandWatch
from runners.backends.script.steps.stepping import ClipCall, Clipping
from runners.backends.script.wrapping import around, ours


class ClipWatch:
    def __init__(self, clip_factor: float, is_stepping: Callable[[], bool]) -> None:
        self.clipping = Clipping()
        self._clip_factor, self._is_stepping = clip_factor, is_stepping
        self._norm_type = 2.0
        self._is_in_call = False
        self.by_hand = HandWatch(lambda: not (self._is_in_call or is_stepping()), lambda: self.clipping)
        self._watch_norm_clips()

        @around("clip_grad_value_", nn.utils, clip_grad)
        def watch_value_clip(
            original: Any, parameters: Any, clip_value: float, *rest: Any, **more: Any
        ) -> None:
            parameters = _listed(parameters)
            if not is_stepping():
                clip_value = clip_value * clip_factor
                self.clipping.calls.append(
                    ClipCall(parameters, _have_gradients(parameters), float(clip_value))
                )
                self._keep_unclipped(parameters)
            with self._in_call():
                original(parameters, clip_value, *rest, **more)

    def _watch_norm_clips(self) -> None:
        # `clip_grad_norm_` calls the private names, and accelerate the public ones.
        for name, owner in ("_clip_grads_with_norm_", clip_grad), ("clip_grads_with_norm_", nn.utils):

            @around(name, owner)
            def watch_clip(
                original: Any, parameters: Any, max_norm: float, total_norm: Tensor, *rest: Any, **more: Any
            ) -> None:
                parameters = _listed(parameters)
                if max_norm != math.inf and not self._is_stepping():
                    max_norm = max_norm * self._clip_factor
                    self._see_norm_clip(parameters, float(max_norm), total_norm)
                with self._in_call():
                    original(parameters, max_norm, total_norm, *rest, **more)

        for name, owner in ("_get_total_norm", clip_grad), ("get_total_norm", nn.utils):

            @around(name, owner)
            def watch_norm(
                original: Any, tensors: Any, norm_type: float = 2.0, *rest: Any, **more: Any
            ) -> Tensor:
                self._norm_type = float(norm_type)
                return original(tensors, norm_type, *rest, **more)

    @contextmanager
    def _in_call(self) -> Iterator[None]:
        self._is_in_call = True
        try:
            yield
        finally:
            self._is_in_call = False

    @ours
    def _see_norm_clip(self, parameters: list[Tensor], threshold: float, total_norm: Tensor) -> None:
        clipping = self.clipping
        norm = float(total_norm.full_tensor() if isinstance(total_norm, DTensor) else total_norm)
        clipping.calls.append(
            ClipCall(parameters, _have_gradients(parameters), threshold, self._norm_type, norm)
        )
        if norm > threshold:
            clipping.scalings.update(parameters)
        if clipping.norm is not None:  # as when a huge threshold serves to log the norm
            threshold = min(threshold, clipping.threshold or threshold)
        clipping.threshold = threshold
        self._keep_unclipped(parameters)
        if clipping.unclipped and clipping.norm is None:
            clipping.norm = norm

    @ours
    def _keep_unclipped(self, owners: list[Tensor]) -> None:
        for owner in owners:
            if owner.grad is not None and owner not in self.clipping.unclipped:
                self.clipping.unclipped[owner] = owner.grad.detach().clone()

    def see_backward(self, follows_step: bool) -> None:
        """A clip that came before this pass did not see the step's gradient."""
        old = self.clipping
        self.clipping = Clipping(
            old.threshold,
            is_early=not follows_step and (old.is_early or bool(old.unclipped)),
            follows_late_clip=old.is_late,
            earlier_calls=old.calls or old.earlier_calls,
        )
        self.by_hand.forget(follows_step)


def _have_gradients(parameters: list[Tensor]) -> bool:
    return any(parameter.grad is not None for parameter in parameters)


def _listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)
