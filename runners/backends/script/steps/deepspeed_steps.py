"""Watches the steps of a DeepSpeed engine that a script makes, itself or through accelerate."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from accelerate import Accelerator
from deepspeed import DeepSpeedEngine
from torch import Tensor, nn

from runners.backends.deepspeed import internals
from runners.backends.deepspeed.drivers.reading import EngineReader, Held
from runners.backends.script.steps.stepping import Clipping, Listener, StateTensor
from runners.backends.script.steps.torch_steps import TorchSteps
from runners.backends.script.wrapping import around, ours
from runners.observe.pieces import Piece
from runners.recipe import CannotFollow


def watch_deepspeed(listener: Listener, plain: TorchSteps) -> None:
    parameter_groups = internals.watch_parameter_groups()

    @around("__init__", DeepSpeedEngine)
    def watch_new_engine(original: Callable[..., None], engine: Any, *arguments: Any, **options: Any) -> None:
        original(engine, *arguments, **options)
        if engine in parameter_groups:
            _EngineSteps(engine, parameter_groups[engine], listener, plain)

    @around("gradient_clipping", DeepSpeedEngine)
    def scale_threshold(original: Callable[..., float], engine: Any) -> float:
        return original(engine) * plain.clip_factor

    # Under DeepSpeed this does nothing, so a threshold that the engine's config lacks is never applied.
    @around("clip_grad_norm_", Accelerator)
    def watch_accelerates_clip(
        original: Any, accelerator: Any, parameters: Any, max_norm: float, *rest: Any, **more: Any
    ) -> Any:
        if accelerator.state.deepspeed_plugin and max_norm != float("inf"):
            plain.clipping.threshold = float(max_norm) * plain.clip_factor
        return original(accelerator, parameters, max_norm, *rest, **more)


class _EngineSteps:
    @ours
    def __init__(
        self, engine: Any, parameter_groups: list[list[nn.Parameter]], listener: Listener, plain: TorchSteps
    ) -> None:
        self._engine, self._parameter_groups = engine, parameter_groups
        self._held = {parameter for group in parameter_groups for parameter in group}
        self._listener, self._plain = listener, plain
        self._reader = EngineReader(engine)
        self.zero_stage: int | None = int(engine.zero_optimization_stage())
        self.loss_scale = 1.0
        internals.around_each_update(engine, self._update)

    def _update(self, update: Callable[[], None]) -> None:
        self._reader.note_loss_scale()
        self.loss_scale = self._reader.loss_scale
        is_watched = self._listener.before_update(self)
        self._plain.depth += 1
        update()
        self._plain.depth -= 1
        if not self._engine.was_step_applied():
            self._listener.skip_update(self.loss_scale)
        elif is_watched:
            self._listener.after_update(self, self._clipping(), weights_are_updated=True)

    @ours
    def _clipping(self) -> Clipping:
        own, asked = float(self._engine.gradient_clipping()), self._plain.clipping.threshold
        norm = self._reader.norm() if own else None
        if not asked or 0 < own <= asked:
            return Clipping(own or None, norm)
        return Clipping(asked, norm, applied_factor=min(1.0, own / norm) if norm else 1.0)

    def groups(self, parameters: Sequence[nn.Parameter]) -> list[tuple[Any, dict[str, Any], list[Any]]]:
        optimizer, known = self._engine.basic_optimizer, set(parameters)
        return [
            (optimizer, group, [member for member in members if member in known])
            for group, members in zip(optimizer.param_groups, self._parameter_groups, strict=True)
        ]

    def weight(self, name: str, parameter: nn.Parameter) -> Iterator[Piece]:
        return _pieces(name, self._reader.weight_reader(master=False)(parameter))

    def master(self, name: str, parameter: nn.Parameter) -> Iterator[Piece]:
        return _pieces(name, self._reader.weight_reader(master=True)(parameter))

    def gradient(self, name: str, parameter: nn.Parameter) -> Iterator[Piece]:
        return _pieces(name, self._reader.gradient(parameter))

    def state(self, parameter: nn.Parameter) -> Mapping[str, Any]:
        """The optimizer holds flat partitions, which all have the same keys and step count."""
        if not parameter.requires_grad or parameter not in self._held:
            return {}
        states = self._engine.basic_optimizer.state
        state: Mapping[str, Any] = states.get(parameter) or next(filter(None, states.values()), {})
        return {
            key: StateTensor(partial(self._state_pieces, parameter, key), value.dtype)
            if isinstance(value, Tensor) and value.ndim
            else value
            for key, value in state.items()
        }

    def _state_pieces(self, parameter: nn.Parameter, key: str, name: str) -> Iterator[Piece]:
        if not (found := self._reader.state(parameter, key)):
            raise CannotFollow("the state that DeepSpeed has loaded for a 16-bit model without ZeRO")
        return _pieces(name, found)


def _pieces(name: str, found: Held) -> Iterator[Piece]:
    if found:
        yield Piece(name, found[0], held=found[1])
