"""Watches the loss scale and the steps of torch's optimizers, under DDP and FSDP2 too."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from runners.backends.hf.dtensors import local_pieces
from runners.backends.rank.rates import is_container
from runners.backends.script.steps.by_hand import local, local_norm
from runners.backends.script.steps.constructions import watch_constructions
from runners.backends.script.steps.stepping import Clipping, Listener, StateTensor
from runners.backends.script.steps.torch_clips import ClipWatch
from runners.backends.script.wrapping import around, ours
from runners.observe.pieces import Piece


class TorchSteps:
    zero_stage: int | None = None

    def __init__(self, listener: Listener, clip_factor: float) -> None:
        self._listener, self.clip_factor = listener, clip_factor
        self.loss_scale = 1.0
        self.depth = 0  # of optimizer steps within one another, or within another engine's
        self.optimizer: Any = None  # the latest to step
        self._is_watched = self._has_stepped = False
        # What an optimizer holds in a parameter's place: the script's own fp32 copy, or the local shard.
        self._masters: dict[Tensor, Tensor] = {}
        self._clips = ClipWatch(clip_factor, lambda: self.depth > 0)
        register_optimizer_step_pre_hook(ours(self._before_step))
        register_optimizer_step_post_hook(ours(self._after_step))
        self._watch_scaler()
        watch_constructions()

    @property
    def clipping(self) -> Clipping:
        return self._clips.clipping

    def see_backward(self) -> None:
        self._clips.see_backward(follows_step=self._has_stepped)
        self._has_stepped = False

    def see_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Call this after each backward pass."""
        self._clips.by_hand.see_gradients(parameters, self.loss_scale)

    def _watch_scaler(self) -> None:
        @around("scale", torch.amp.GradScaler)
        def watch_scale(original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
            self.loss_scale = scaler.get_scale()
            return original(scaler, outputs)

        @around("update", torch.amp.GradScaler)
        def watch_skipped_step(original: Callable[..., None], scaler: Any, *rest: Any, **more: Any) -> None:
            if scaler.is_enabled() and not (self._has_stepped or self.depth):
                self._listener.skip_update(self.loss_scale)
            original(scaler, *rest, **more)

    def _before_step(self, optimizer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if is_container(optimizer):
            return None
        self.depth += 1
        # A fused optimizer is called even after an overflow, and then does nothing.
        if self.depth > 1 or getattr(optimizer, "found_inf", False):
            return None
        self.optimizer = optimizer
        if not (closure := options.get("closure") or (arguments[1:] and arguments[1])):
            self._is_watched = self._listener.before_update(self)
            return None

        def watched_closure() -> Any:
            self.depth -= 1
            loss = closure()
            self.depth += 1
            self._is_watched = self._listener.before_update(self)
            return loss

        return arguments[:1], {**options, "closure": watched_closure}

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if is_container(optimizer):
            return
        self.depth -= 1
        if not self.depth and self._is_watched:
            self._is_watched, self._has_stepped = False, True
            self._listener.after_update(self, self.clipping, weights_are_updated=not self._masters)

    def groups(self, parameters: Sequence[Tensor]) -> list[tuple[Any, dict[str, Any], list[Tensor]]]:
        held = [tensor for group in self.optimizer.param_groups for tensor in group["params"]]
        self._find_masters(parameters, held)
        owners = {self._masters.get(parameter, parameter): parameter for parameter in parameters}
        with_gradient = [tensor for tensor in held if tensor.grad is not None]
        self.clipping.has_outsiders |= any(tensor not in owners for tensor in with_gradient)
        if any(tensor in owners for tensor in held):
            self._measure_clip({owners[tensor]: tensor for tensor in with_gradient if tensor in owners})
        return [
            (self.optimizer, group, [owners[tensor] for tensor in group["params"] if tensor in owners])
            for group in self.optimizer.param_groups
        ]

    def _find_masters(self, parameters: Sequence[Tensor], held: list[Tensor]) -> None:
        """An fp32 tensor of the optimizer is the master of the first parameter that it rounds to."""
        known, direct = {*parameters, *self._masters.values()}, set(held)
        free = [parameter for parameter in parameters if parameter.requires_grad and parameter not in direct]
        for tensor in held:
            if tensor in known or tensor.dtype != torch.float32:
                continue
            matches = [
                parameter
                for parameter in free
                if parameter not in self._masters and _rounds_to(local(tensor), local(parameter))
            ]
            same = [match for match in matches if local(match).data_ptr() == local(tensor).data_ptr()]
            if matches:
                self._masters[(same or matches)[0]] = tensor

    def _measure_clip(self, held: Mapping[Tensor, Tensor]) -> None:
        """`held` has the optimizer's tensor for each parameter with a gradient."""
        clipping, by_hand = self.clipping, self._clips.by_hand
        clipping.stepped |= {tensor: parameter for parameter, tensor in held.items()}
        now = {parameter: tensor.grad for parameter, tensor in held.items() if tensor.grad is not None}
        kept = {parameter: self._kept(parameter) for parameter in now}
        latest = {key: now[key] if gradient is None else gradient for key, gradient in kept.items()}
        if all(gradient is None for gradient in kept.values()):
            for parameter, gradient in by_hand.before_unseen_clip(now, self._pending_scale).items():
                clipping.unclipped[held[parameter]] = latest[parameter] = gradient
                clipping.changed_by_hand.add(parameter)
        clipping.norms |= {key: (local_norm(latest[key]), local_norm(now[key])) for key in now}
        before, after = (math.hypot(*(norms[side] for norms in clipping.norms.values())) for side in (0, 1))
        clipping.applied_factor = after / before if before else None
        clipping.is_empty = not now
        factor = by_hand.common_factor(latest)
        clipping.rescaled = None if factor is None else factor / self._pending_scale

    @property
    def _pending_scale(self) -> float:
        """A fused optimizer divides the loss scale out itself."""
        return float(getattr(self.optimizer, "grad_scale", None) or 1.0)

    def _held(self, parameter: Tensor) -> Tensor:
        return self._masters.get(parameter, parameter)

    def _kept(self, parameter: Tensor) -> Tensor | None:
        """Its gradient from before the clip, if there was one."""
        unclipped = self.clipping.unclipped
        return unclipped.get(self._held(parameter), unclipped.get(parameter))

    def weight(self, name: str, parameter: Tensor) -> Iterator[Piece]:
        return local_pieces(name, parameter.detach())

    def master(self, name: str, parameter: Tensor) -> Iterator[Piece]:
        return _pieces(parameter, self._held(parameter), name)

    def gradient(self, name: str, parameter: Tensor) -> Iterator[Piece]:
        kept = self._kept(parameter)
        return self._unscaled(name, parameter, self._held(parameter).grad if kept is None else kept)

    def clipped(self, name: str, parameter: Tensor) -> Iterator[Piece]:
        if self._kept(parameter) is not None:
            yield from self._unscaled(name, parameter, self._held(parameter).grad)

    def _unscaled(self, name: str, parameter: Tensor, gradient: Tensor | None) -> Iterator[Piece]:
        if gradient is not None:
            yield from _pieces(parameter, gradient.detach().float() / self._pending_scale, name)

    def state(self, parameter: Tensor) -> Mapping[str, Any]:
        state = self.optimizer.state.get(self._held(parameter), {})
        shapes = {parameter.shape, local(parameter).shape}
        return {
            key: StateTensor(partial(_pieces, parameter, value), value.dtype, isinstance(value, DTensor))
            if isinstance(value, Tensor) and value.shape in shapes and key != "step"
            else value
            for key, value in state.items()
        }


def _rounds_to(master: Tensor, weight: Tensor) -> bool:
    return master.shape == weight.shape and master.to(weight.device, weight.dtype).equal(weight)


def _pieces(parameter: Tensor, tensor: Tensor, name: str) -> Iterator[Piece]:
    """A plain tensor with the shape of the parameter's shard lies where that does."""
    tensor = tensor.detach()
    is_shard = not isinstance(tensor, DTensor) and tensor.shape == local(parameter).shape
    if is_shard and isinstance(parameter, DTensor):
        mesh, placements = parameter.device_mesh, parameter.placements
        tensor = DTensor.from_local(
            tensor, mesh, placements, shape=parameter.shape, stride=parameter.stride()
        )
    return local_pieces(name, tensor)
