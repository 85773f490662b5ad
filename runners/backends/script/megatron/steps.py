"""Watches the steps of Megatron's optimizers, with and without the distributed one."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from megatron.core.optimizer import DistributedOptimizer
from megatron.core.optimizer.optimizer import ChainedOptimizer, MegatronOptimizer
from torch import Tensor, nn

from runners.backends.megatron.reading import Held, OptimizerReader
from runners.backends.script.recording.recorder import Recorder
from runners.backends.script.steps.stepping import Clipping, StateTensor
from runners.backends.script.steps.torch_steps import TorchSteps
from runners.backends.script.wrapping import around, ours
from runners.observe.pieces import Piece
from runners.recipe import CannotFollow

# The truth steps Hugging Face's parameters, which another optimizer may not treat as it does Megatron's.
_ELEMENTWISE = ("Adam", "AdamW", "SGD", "FusedAdam", "FusedSGD")


def watch_optimizers(recorder: Recorder, plain: TorchSteps) -> None:
    def step(optimizer: Any, original: Callable[[], Any]) -> Any:
        # One within a chain is part of the chain's step.
        return original() if plain.depth else _MegatronStep(optimizer, recorder, plain).run(original)

    @ours
    def require_whole_step() -> None:
        if not plain.depth:
            raise CannotFollow("a script that calls step_with_ready_grads; call the optimizer's step")

    def update(original: Callable[[], bool]) -> bool:
        require_whole_step()
        return original()

    # The object is hooked, since a subclass's `step` may go on after that of its base.
    @around("__init__", MegatronOptimizer, ChainedOptimizer)
    def watch_new_optimizer(original: Callable[..., None], optimizer: Any, *rest: Any, **more: Any) -> None:
        original(optimizer, *rest, **more)
        optimizer.step = partial(step, optimizer, optimizer.step)
        optimizer.step_with_ready_grads = partial(update, optimizer.step_with_ready_grads)


class _MegatronStep:
    """The `Stepper` of one step. Its pieces have the shapes of Megatron's parameters."""

    @ours
    def __init__(self, optimizer: Any, recorder: Recorder, plain: TorchSteps) -> None:
        self._recorder, self._plain, self._reader = recorder, plain, OptimizerReader(optimizer)
        self._optimizer, self._config = optimizer, optimizer.config
        self._parts = [part for part in self._reader.parts if part.optimizer is not None]
        self.zero_stage: int | None = int(self._reader.is_sharded)
        self.loss_scale = self._reader.loss_scale
        self._ungathered: list[
            Any
        ] = []  # the chunks that would get the other ranks' updates in their next pass
        self._unclipped_norm = 0.0
        if getattr(self._config, "use_precision_aware_optimizer", False):
            raise CannotFollow("use_precision_aware_optimizer, which hides the master weights")
        if any(getattr(chunk.ddp_config, "use_megatron_fsdp", False) for chunk in self._sharded_chunks()):
            raise CannotFollow("Megatron's FSDP")
        self._fp32_shards: dict[Tensor, Tensor] = {}
        for part in (part for part in self._parts if isinstance(part, DistributedOptimizer)):
            for parameters, shards in zip(part.model_fp32_groups, part.shard_fp32_groups, strict=True):
                self._fp32_shards |= zip(parameters, shards, strict=True)

    def run(self, step: Callable[[], Any]) -> Any:
        is_watched = self._recorder.before_update(self)
        prepare = partial(self._prepare, self._optimizer.prepare_grads)
        with self._stepping() as threshold, patch.object(self._optimizer, "prepare_grads", prepare):
            has_stepped, norm, _ = outcome = step()
        if not has_stepped:
            self._recorder.skip_update(self.loss_scale)
        elif is_watched:
            self._ungathered = [one for one in self._sharded_chunks() if one.ddp_config.overlap_param_gather]
            clipping = Clipping(threshold, float(norm)) if threshold > 0 else Clipping()
            if self._unclipped_norm:
                clipping.applied_factor = self._local_norm() / self._unclipped_norm
            self._recorder.after_update(self, clipping, weights_are_updated=True)
            if self._reader.is_sharded:  # the parameters that it has not stepped are other ranks'
                self._recorder.close_step()
        return outcome

    def _prepare(self, prepare_grads: Callable[[], bool]) -> bool:
        has_overflowed = prepare_grads()
        self._unclipped_norm = self._local_norm()
        return has_overflowed

    @ours
    def _local_norm(self) -> float:
        """Of the gradients that this rank's inner optimizers have."""
        gradients = (tensor.grad for part in self._parts for tensor in part.get_parameters())
        return math.hypot(
            *(gradient.double().norm().item() for gradient in gradients if gradient is not None)
        )

    @contextmanager
    def _stepping(self) -> Iterator[float]:
        """Yields the clip's threshold, which a second run of `step` may lower."""
        configs = {id(part.config): part.config for part in self._parts} | {id(self._config): self._config}
        own = self._config.clip_grad
        for config in configs.values():
            config.clip_grad = own * self._plain.clip_factor
        self._plain.depth += 1
        try:
            yield self._config.clip_grad
        finally:
            self._plain.depth -= 1
            for config in configs.values():
                config.clip_grad = own

    def _sharded_chunks(self) -> list[Any]:
        parts = (part for part in self._parts if isinstance(part, DistributedOptimizer))
        return list(dict.fromkeys(chunk for part in parts for chunk in part.model_chunks))

    def groups(self, parameters: Sequence[nn.Parameter]) -> list[tuple[Any, dict[str, Any], list[Any]]]:
        owners = {self._stepped_tensor(parameter): parameter for parameter in parameters}
        return [
            (part.optimizer, group, [owners[tensor] for tensor in group["params"] if tensor in owners])
            for part in self._parts
            for group in part.optimizer.param_groups
        ]

    def _stepped_tensor(self, parameter: nn.Parameter) -> Tensor:
        """What an inner optimizer has in the parameter's place, if any has it: a master, or a shard."""
        master = getattr(parameter, "main_param", None)
        return self._fp32_shards.get(parameter, parameter) if master is None else master

    def state(self, parameter: nn.Parameter) -> Mapping[str, Any]:
        def pieces(values: Tensor, name: str) -> Iterator[Piece]:
            return _pieces(name, self._reader.in_shape_of(parameter, values))

        tensor, found = self._stepped_tensor(parameter), {}
        for inner in (part.optimizer for part in self._parts):
            if type(inner).__name__ not in _ELEMENTWISE:
                raise CannotFollow(f"{type(inner).__name__} on Megatron's fused weights")
            for key, value in inner.state.get(tensor, {}).items():
                is_by_element = isinstance(value, Tensor) and value.shape == tensor.shape and key != "step"
                found[key] = StateTensor(partial(pieces, value), value.dtype) if is_by_element else value
        return found

    def weight(self, name: str, parameter: nn.Parameter) -> Iterator[Piece]:
        # The weights are read only after the last step, which all ranks have just taken.
        while self._ungathered:
            self._ungathered.pop(0).start_param_sync(force_sync=True)
        yield Piece(name, parameter.detach())

    def master(self, name: str, parameter: nn.Parameter) -> Iterator[Piece]:
        return _pieces(name, self._reader.master(parameter))

    def gradient(self, name: str, parameter: nn.Parameter) -> Iterator[Piece]:
        return _pieces(name, self._reader.gradient(parameter))


def _pieces(name: str, found: Held) -> Iterator[Piece]:
    if found and (found[1] is None or found[1].any()):
        yield Piece(name, found[0], held=found[1])
