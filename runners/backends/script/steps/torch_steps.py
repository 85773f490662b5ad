"""Watches the clipping, the loss scale and the steps of torch's optimizers, under DDP and FSDP2 too."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from runners.backends.hf.dtensors import local_pieces
from runners.backends.script.steps.by_hand import Outline, common_factor, is_clamped
from runners.backends.script.steps.stepping import Clipping, Listener
from runners.backends.script.wrapping import around, ours
from runners.observe.pieces import Piece


class TorchSteps:
    zero_stage: int | None = None

    def __init__(self, listener: Listener, clip_factor: float) -> None:
        self._listener, self.clip_factor = listener, clip_factor
        self.clipping = Clipping()
        self.loss_scale = 1.0
        self._norm_type = 2.0
        self.depth = 0  # of optimizer steps within one another, or within another engine's
        self._optimizer: Any = None
        self._is_watched = self._has_stepped = False
        self._masters: dict[Tensor, Tensor] = {}  # the script's own fp32 copies, by parameter
        self._from_backward: dict[Tensor, Outline] = {}  # the gradients as the last backward pass left them
        register_optimizer_step_pre_hook(ours(self._before_step))
        register_optimizer_step_post_hook(ours(self._after_step))
        self._watch_clipping()
        self._watch_scaler()

    def _watch_clipping(self) -> None:
        # `clip_grad_norm_` calls the private names, and accelerate the public ones.
        for name, owner in ("_clip_grads_with_norm_", clip_grad), ("clip_grads_with_norm_", nn.utils):

            @around(name, owner)
            def watch_clip(
                original: Any, parameters: Any, max_norm: float, total_norm: Tensor, *rest: Any, **more: Any
            ) -> None:
                parameters = _listed(parameters)
                if max_norm != math.inf and not self.depth:
                    max_norm = max_norm * self.clip_factor
                    self._see_clip(parameters, float(max_norm), total_norm)
                original(parameters, max_norm, total_norm, *rest, **more)

        for name, owner in ("_get_total_norm", clip_grad), ("get_total_norm", nn.utils):

            @around(name, owner)
            def watch_norm(
                original: Any, tensors: Any, norm_type: float = 2.0, *rest: Any, **more: Any
            ) -> Tensor:
                self._norm_type = float(norm_type)
                return original(tensors, norm_type, *rest, **more)

        @around("clip_grad_value_", nn.utils, clip_grad)
        def watch_clip_by_value(original: Any, parameters: Any, *rest: Any, **more: Any) -> None:
            self._keep_unclipped(parameters := _listed(parameters))
            self.clipping.obstacle = "clip_grad_value_"
            original(parameters, *rest, **more)

    @ours
    def _see_clip(self, parameters: list[Tensor], threshold: float, total_norm: Tensor) -> None:
        clipping = self.clipping
        norm = float(total_norm.full_tensor() if isinstance(total_norm, DTensor) else total_norm)
        if self._norm_type != 2:
            clipping.obstacle = f"a clip by the {self._norm_type:g}-norm"
        is_repeat = all(
            parameter in clipping.unclipped for parameter in parameters if parameter.grad is not None
        )
        if clipping.norm is not None and is_repeat:  # as when a huge threshold serves to log the norm
            threshold = min(threshold, clipping.threshold or threshold)
        elif clipping.norm is not None and (clipping.threshold, clipping.norm) != (threshold, norm):
            clipping.obstacle = "separate clips for parts of the model"
        clipping.threshold = threshold
        self._keep_unclipped(parameters)
        if clipping.unclipped and clipping.norm is None:
            clipping.norm = norm

    @ours
    def _keep_unclipped(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if parameter.grad is not None and parameter not in self.clipping.unclipped:
                self.clipping.unclipped[parameter] = parameter.grad.detach().clone()

    def see_backward(self) -> None:
        """A clip that came before this pass did not see the step's gradient."""
        is_early = not self._has_stepped and (self.clipping.is_early or bool(self.clipping.unclipped))
        self.clipping, self._has_stepped = Clipping(self.clipping.threshold, is_early=is_early), False

    def see_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Call this after each backward pass."""
        self._from_backward = {
            parameter: Outline.of(_local(parameter.grad), self.loss_scale)
            for parameter in parameters
            if parameter.grad is not None
        }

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
        self.depth += 1
        # A fused optimizer is called even after an overflow, and then does nothing.
        if self.depth > 1 or getattr(optimizer, "found_inf", False):
            return None
        self._optimizer = optimizer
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

    def _after_step(self, *_: Any) -> None:
        self.depth -= 1
        if not self.depth and self._is_watched:
            self._is_watched, self._has_stepped = False, True
            self._listener.after_update(self, self.clipping, weights_are_updated=not self._masters)

    def groups(self, parameters: Sequence[Tensor]) -> list[tuple[Any, dict[str, Any], list[Tensor]]]:
        held = [tensor for group in self._optimizer.param_groups for tensor in group["params"]]
        self._find_masters(parameters, held)
        owners = {self._masters.get(parameter, parameter): parameter for parameter in parameters}
        self._measure_clip([(owners[tensor], tensor) for tensor in held if tensor in owners])
        return [
            (self._optimizer, group, [owners[tensor] for tensor in group["params"] if tensor in owners])
            for group in self._optimizer.param_groups
        ]

    def _find_masters(self, parameters: Sequence[Tensor], held: list[Tensor]) -> None:
        """An fp32 tensor of the optimizer is the master of the first parameter that it rounds to."""
        known, direct = {*parameters, *self._masters.values()}, set(held)
        free = [parameter for parameter in parameters if parameter.requires_grad and parameter not in direct]
        for tensor in held:
            if tensor in known or tensor.dtype != torch.float32:
                continue
            for parameter in free:
                may_match = parameter not in self._masters and parameter.shape == tensor.shape
                if may_match and _local(tensor).to(parameter.device, parameter.dtype).equal(
                    _local(parameter)
                ):
                    self._masters[parameter] = tensor
                    break

    def _measure_clip(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        now = [(parameter, tensor) for parameter, tensor in pairs if tensor.grad is not None]
        before = math.hypot(*(_local_norm(self._unclipped(parameter)) for parameter, _ in now))
        after = math.hypot(*(_local_norm(tensor.grad) for _, tensor in now)) / self._pending_scale
        self.clipping.applied_factor = after / before if before else None
        self.clipping.is_empty = not now
        outlines = {parameter: Outline.of(_local(self._unclipped(parameter))) for parameter, _ in now}
        self.clipping.rescaled = common_factor(self._from_backward, outlines)
        self.clipping.is_clamped |= is_clamped(self._from_backward, outlines)

    @property
    def _pending_scale(self) -> float:
        """A fused optimizer divides the loss scale out itself."""
        return float(getattr(self._optimizer, "grad_scale", None) or 1.0)

    def _unclipped(self, parameter: Tensor) -> Tensor | None:
        master, kept = self._masters.get(parameter, parameter), self.clipping.unclipped
        gradient = kept.get(master, kept.get(parameter, master.grad))
        return None if gradient is None else gradient.detach().float() / self._pending_scale

    def weight(self, name: str, parameter: Tensor) -> Iterator[Piece]:
        return local_pieces(name, parameter.detach())

    def master(self, name: str, parameter: Tensor) -> Iterator[Piece]:
        return local_pieces(name, self._masters.get(parameter, parameter).detach())

    def gradient(self, name: str, parameter: Tensor) -> Iterator[Piece]:
        if (gradient := self._unclipped(parameter)) is not None:
            yield from local_pieces(name, gradient)


def _listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def _local(tensor: Any) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _local_norm(tensor: Any) -> float:
    return _local(tensor).float().norm().item()
