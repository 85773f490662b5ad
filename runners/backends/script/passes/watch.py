"""Records each forward pass that a script makes with gradients on, and whether a backward pass reaches it."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runners.backends.script.adapter import ModelAdapter
from runners.backends.script.passes.loss_gradient import Outputs, reaches_weights
from runners.backends.script.passes.rows import Inputs, kept_positions, shifted, targets_from_gradient
from runners.backends.script.wrapping import ours
from runners.models.batch import IGNORED
from runners.models.hf.config import turn_off_noise
from runners.observe.pieces import Kind
from runners.observe.sink import Sink
from runners.observe.taps import Taps
from runners.recipe import CannotFollow
from runners.traits import Traits

# These attributes hold lists, so that torch takes no notice of the module, and a deep copy finds its own.
_MODEL, _WRAPPER = "_matrix_model", "_matrix_wrapper"


@dataclass
class Pass:
    model: nn.Module
    inputs: Inputs
    sink: Sink
    autocasts: bool
    is_training: bool  # the model was in training mode
    is_open: bool = True  # its outputs have not been seen yet
    given: Tensor | None = None  # the labels that the model was given, shifted
    inferred: Tensor | None = None  # those that the gradient shows
    uses_own_loss: bool = False  # the script makes its loss of the logits, and not of the model's loss
    is_trained: bool = False
    balances: bool = False  # its loss includes the experts' balancing loss
    is_finite: bool = True  # its forward pass was
    outputs: Outputs = field(default_factory=Outputs, repr=False)

    @property
    def targets(self) -> Tensor:
        found = self.inferred if self.uses_own_loss or self.given is None else self.given
        assert found is not None
        return found

    def report_token_losses(self) -> None:
        """Those of a fused loss are its own. Otherwise they follow from the logits."""
        targets = self.targets
        if self.sink.wants(Kind.TOKEN_LOSS) and (losses := self.outputs.losses(targets)) is not None:
            self.sink.token_losses(losses, self.inputs.tokens.masked_fill(targets == IGNORED, -1))

    def take_next_tokens_as_labels(self) -> None:
        """The gradient of a loss of another shape, as with label smoothing, does not show its labels."""
        if self.uses_own_loss and self.inferred is not None:
            self.inferred = self.inputs.next_ids.masked_fill(self.inferred == IGNORED, IGNORED)


class _EagerTaps(Taps):
    _fire = torch.compiler.disable(ours(Taps._fire))


class PassWatch:
    """Hooks every model of the cell's kind that the script builds. `torch.compile` leaves the hooks out."""

    def __init__(
        self, traits: Traits, adapter: ModelAdapter, before_pass: Callable[[int], Collection[Kind]]
    ) -> None:
        """`before_pass` gets the number of positions, and returns the kinds of tensor to record."""
        self._traits = traits
        self._adapter = adapter
        self._before_pass = before_pass
        self.passes: list[Pass] = []
        self.has_model = False
        self.had_noise = False
        self._taps = _EagerTaps()
        self._tapped: set[int] = set()
        self._watching = ExitStack()
        self._current: Pass | None = None
        adapter.find_models(self._hook_model)

    def _hook_model(self, model: nn.Module, stack: nn.Module) -> None:
        self.has_model = True
        # The blocks' owner is hooked, since a fused loss may call it and skip the model's own `forward`.
        vars(stack)[_MODEL] = [model]
        stack.register_forward_pre_hook(_as_hook(self._start), with_kwargs=True)
        stack.register_forward_hook(_as_hook(self._see_hidden_states), with_kwargs=True)
        model.register_forward_hook(_as_hook(self._see_output), with_kwargs=True)

    def hook_wrapper(self, wrapper: nn.Module, model: nn.Module) -> None:
        """peft's wrapper calls the model's `forward` directly, which passes its hooks by."""
        vars(model)[_WRAPPER] = [wrapper]
        wrapper.register_forward_hook(_as_hook(self._see_output), with_kwargs=True)

    def _start(self, stack: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        (model,) = vars(stack)[_MODEL]
        self.had_noise |= turn_off_noise(model)
        self._current = None
        if not (torch.is_grad_enabled() and any(parameter.requires_grad for parameter in model.parameters())):
            return
        named = _by_name(stack, arguments, options)
        if named.get("input_ids") is None:
            raise CannotFollow("a model that is called with inputs_embeds in place of input_ids")
        kinds = self._before_pass(named["input_ids"].numel())
        if id(model) not in self._tapped:
            self._tapped.add(id(model))
            self._adapter.tap(self._taps, model)
        autocasts = torch.is_autocast_enabled(named["input_ids"].device.type)
        self._current = current = Pass(model, Inputs.of(named), Sink(kinds), autocasts, stack.training)
        self.passes.append(current)
        self._watching.close()
        self._watching.enter_context(self._taps.watching(current.sink, current.inputs.tokens))

    def _see_hidden_states(self, _stack: nn.Module, _arguments: Any, _options: Any, output: Any) -> None:
        self._watching.close()
        if not (current := self._current):
            return
        current.is_finite = bool(output[0].isfinite().all())

        def reached(gradient: Tensor) -> None:
            current.is_trained = True
            if current.inferred is None:
                current.inferred = current.inputs.next_ids.masked_fill(~gradient.any(-1).cpu(), IGNORED)

        _on_gradient(output[0], reached)

    def _see_output(
        self, module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any], output: Any
    ) -> None:
        if not (current := self._current) or not current.is_open:
            return
        current.is_open, shape = False, current.inputs.ids.shape
        named = _by_name(module, arguments, options)
        kept = kept_positions(named.get("logits_to_keep"), shape[1])
        if (labels := named.get("shift_labels")) is not None:
            current.given = _spread(labels.cpu(), kept, shape[1], IGNORED)
        elif (labels := named.get("labels")) is not None:
            is_shifted = self._traits.behaviour.loss_call == "mean_of_shifted"
            targets = labels.cpu() if is_shifted else shifted(labels.cpu())
            current.given = _spread(targets, kept, shape[1], IGNORED)
        if not isinstance(output, Mapping):
            output = dict(zip(["loss", "logits"][labels is None :], output, strict=False))
        logits, log_probs = output.get("logits"), output.get("log_probs")
        if isinstance(logits, Tensor) and logits.shape == (shape[0], len(kept), self._traits.vocab_size):
            _see_logits(current, logits, kept)
        elif isinstance(log_probs, Tensor) and log_probs.ndim == 2:  # TRL's fused head
            _see_log_probs(current, log_probs)
        if isinstance(loss := output.get("loss"), Tensor) and loss.numel() == 1:
            _see_own_loss(current, loss)
        if isinstance(imbalance := output.get("aux_loss"), Tensor):
            # accelerate may hand out a copy of it, while the gradient goes through the model's own loss.
            for loss in (imbalance, output.get("loss")):
                _on_gradient(loss, lambda _: setattr(current, "balances", True))


def _see_logits(current: Pass, logits: Tensor, kept: Tensor) -> None:
    outputs, length = current.outputs, current.inputs.ids.shape[1]
    current.sink.logits(logits, current.inputs.tokens[:, kept])
    outputs.logits = _spread(logits.detach().cpu().float(), kept, length, 0.0)
    outputs.nodes += (logits.grad_fn,)
    current.uses_own_loss = True
    current.is_finite &= not outputs.logits.isnan().any()

    def reached(gradient: Tensor) -> None:
        gradient = _spread(gradient.cpu().float(), kept, length, 0.0)
        if outputs.logit_gradient is not None:
            gradient += outputs.logit_gradient
        outputs.logit_gradient = gradient
        if current.uses_own_loss:
            current.inferred = targets_from_gradient(gradient, current.inputs.next_ids)

    _on_gradient(logits, reached)


def _see_log_probs(current: Pass, log_probs: Tensor) -> None:
    def as_losses(values: Tensor) -> Tensor:
        return F.pad(-values.detach().float().cpu(), (0, current.inputs.ids.shape[1] - values.shape[1]))

    current.outputs.token_losses = as_losses(log_probs)
    current.outputs.nodes += (log_probs.grad_fn,)
    _on_gradient(log_probs, lambda gradient: setattr(current.outputs, "token_weights", as_losses(gradient)))


def _see_own_loss(current: Pass, loss: Tensor) -> None:
    outputs, value = current.outputs, loss.item()
    # The mean over no labels is NaN too.
    if current.given is not None and (current.given != IGNORED).any():
        current.is_finite &= math.isfinite(value)
    # accelerate hands out a copy of the logits in fp32, and the loss was made of the original.
    is_apart = reaches_weights([loss.grad_fn], outputs.nodes)
    if is_apart:
        outputs.nodes += (loss.grad_fn,)

    def reached(gradient: Tensor) -> None:
        current.uses_own_loss = False
        if is_apart:
            outputs.own_loss_part = gradient.item() * value

    _on_gradient(loss, reached)


def _spread(values: Tensor, kept: Tensor, length: int, filler: float) -> Tensor:
    """A copy of `values` with a place for every position, if they are of the kept positions alone."""
    if values.shape[1] == length:
        return values.clone()
    whole = values.new_full((len(values), length, *values.shape[2:]), filler)
    return whole.index_copy_(1, kept, values)


def wrapper_of(model: nn.Module) -> Any:
    """peft's, if the model has one."""
    return vars(model).get(_WRAPPER, [None])[0]


def _as_hook(method: Callable[..., None]) -> Callable[..., None]:
    # A deep copy of a model would copy the object behind a bound method, but shares a plain function.
    return torch.compiler.disable(ours(lambda *arguments: method(*arguments)))


def _on_gradient(tensor: Any, callback: Callable[[Tensor], None]) -> None:
    if isinstance(tensor, Tensor) and tensor.requires_grad:
        tensor.register_hook(ours(lambda gradient: None if gradient is None else callback(gradient)))


def _by_name(module: nn.Module, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> dict[str, Any]:
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    return {**dict(zip(names, arguments, strict=False)), **options}
