"""Records each forward pass that a script makes with gradients on, and whether a backward pass reaches it."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from runners.backends.script.adapter import ModelAdapter
from runners.backends.script.passes.loss_gradient import Outputs, reaches_weights
from runners.backends.script.passes.rows import Inputs, targets_from_gradient
from runners.backends.script.steps.by_hand import local
from runners.backends.script.wrapping import ours
from runners.models.batch import IGNORED
from runners.models.hf.config import turn_off_noise
from runners.observe.pieces import Kind
from runners.observe.sink import Sink
from runners.observe.taps import Taps


@dataclass
class Pass:
    """One microbatch on this rank."""

    adapter: ModelAdapter
    model: nn.Module
    inputs: Inputs
    sink: Sink
    autocasts: bool
    is_training: bool  # the model was in training mode
    microbatch: int | None = None  # its number in a pipeline's schedule
    has_head: bool = True  # false on a pipeline's earlier stages, which see no labels and no loss
    is_open: bool = True  # its outputs have not been seen yet
    given: Tensor | None = None  # the labels that the model was given, shifted
    inferred: Tensor | None = None  # those that the gradient shows
    uses_own_loss: bool = False  # the script makes its loss of the logits, and not of the model's loss
    is_trained: bool = False
    balances: bool = False  # its loss includes the experts' balancing loss
    is_finite: bool = True  # its forward pass was
    ends: tuple[Any, ...] = ()  # the nodes of autograd's graph that any gradient for it goes through
    outputs: Outputs = field(default_factory=Outputs, repr=False)

    @property
    def targets(self) -> Tensor:
        if not self.has_head:
            return torch.full_like(self.inputs.ids, IGNORED)
        found = self.inferred if self.uses_own_loss or self.given is None else self.given
        assert found is not None
        return found

    def report_token_losses(self) -> None:
        """Those of a fused loss are its own. Otherwise they follow from the logits."""
        targets = self.targets
        if self.sink.wants(Kind.TOKEN_LOSS) and (losses := self.outputs.losses(targets)) is not None:
            self.sink.token_losses(losses, self.inputs.tokens.masked_fill(targets == IGNORED, -1))


@dataclass(frozen=True)
class Returned:
    """What a model's call gave, and the labels that it was given. Any of it may be absent."""

    positions: Tensor  # of the row, for which there are logits or labels
    logits: Sequence[Tensor] = ()  # [rows, positions, vocabulary], or in parts along the positions
    are_scores: bool = False  # they are rewards, or the logits of classes
    # Makes [rows, positions, vocabulary] of the logits and of their gradient, where they lie otherwise.
    arrange: Callable[[Tensor], Tensor] | None = None
    labels: Tensor | None = None  # [rows, positions or length]: the token that each position must predict
    log_probs: Tensor | None = None  # [rows, up to length]: the labels', from a fused head
    token_losses: Tensor | None = None  # [rows, length]: the labels' cross entropies, likewise
    loss: Tensor | None = None  # the model's own
    imbalance: Tensor | None = None  # the experts' balancing loss


class _EagerTaps(Taps):
    _fire = torch.compiler.disable(ours(Taps._fire))


class PassWatch:
    """An adapter calls `enters` and `begin` before a model's blocks, and the `see_` methods after them."""

    def __init__(self, before_pass: Callable[[int], Collection[Kind]], keeps_noise: bool) -> None:
        """`before_pass` gets the number of positions, and returns the kinds of tensor to record."""
        self._before_pass = before_pass
        self._keeps_noise = keeps_noise
        self.passes: list[Pass] = []
        self.current: Pass | None = None
        self.has_model = False
        self.other_models: list[str] = []  # the classes of those that are not the cell's
        self.critics: set[nn.Module] = set()  # models that train beside the one that is judged
        self.wanted = ""  # what a script must do for its model to be found
        self.had_noise = False
        self._taps = _EagerTaps()
        self._tapped: set[int] = set()
        self._watching = ExitStack()

    def enters(self, model: nn.Module) -> bool:
        """Whether this call of the model can train it. Its dropout is turned off in any case."""
        if not self._keeps_noise:
            self.had_noise |= turn_off_noise(model)
        self.current = None
        return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in model.parameters())

    def begin(
        self,
        adapter: ModelAdapter,
        model: nn.Module,
        inputs: Inputs,
        microbatch: int | None = None,
        has_head: bool = True,
    ) -> None:
        """A pipeline's stages on one rank share one `model`, and one pass for each `microbatch`."""
        kinds = self._before_pass(inputs.ids.numel())
        if id(model) not in self._tapped:
            self._tapped.add(id(model))
            adapter.tap(self._taps, model)
        begun = (one for one in self.passes if one.microbatch == microbatch and not one.is_trained)
        if microbatch is None or not (current := next(begun, None)):
            current = Pass(adapter, model, inputs, Sink(kinds), _autocasts(model), model.training, microbatch)
            self.passes.append(current)
        self.current, current.has_head = current, has_head
        self._watching.close()
        self._watching.enter_context(
            self._taps.watching(current.sink, inputs.tokens[:, inputs.own_positions])
        )

    def see_autocast(self) -> None:
        if self.current:
            self.current.autocasts |= _autocasts(self.current.model)

    def is_reached_by(self, losses: Sequence[Tensor]) -> bool:
        """False of a backward pass through another model alone, such as a critic."""
        ends = {node for one in self.passes for node in one.ends}
        waiting, seen = [loss.grad_fn for loss in losses], set()
        while waiting and ends:
            node = waiting.pop()
            if node in ends:
                return True
            if node is not None and node not in seen:
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
        return not self.critics

    def see_hidden_states(self, hidden: Tensor) -> None:
        """The output of the last block or norm on this rank, [rows, length, width]."""
        self._watching.close()
        if not (current := self.current):
            return
        current.is_finite &= bool(local(hidden).isfinite().all())
        current.ends += (hidden.grad_fn,)

        def reached(gradient: Tensor) -> None:
            current.is_trained = True
            if current.inferred is None and local(gradient).shape[:2] == current.inputs.ids.shape:
                is_reached = local(gradient).any(-1).cpu()
                current.inferred = current.inputs.next_ids.masked_fill(~is_reached, IGNORED)

        current.outputs.see_hidden_states(hidden)
        on_gradient(hidden, reached)

    def see_outputs(self, returned: Returned) -> None:
        if not (current := self.current) or not current.is_open:
            return
        current.is_open, length = False, current.inputs.ids.shape[1]
        if returned.labels is not None:
            current.given = _spread(returned.labels.to("cpu", copy=True), returned.positions, length, IGNORED)
        if returned.logits:
            ends = list(itertools.accumulate(part.shape[1] for part in returned.logits[:-1]))
            for part, positions in zip(returned.logits, returned.positions.tensor_split(ends), strict=True):
                _see_logits(current, part, positions, returned)
        elif returned.log_probs is not None:
            _see_token_losses(current, returned.log_probs, sign=-1)
        elif returned.token_losses is not None:
            _see_token_losses(current, returned.token_losses, sign=1)
        if returned.imbalance is not None:
            current.outputs.see_imbalance(returned.imbalance)
        if returned.loss is not None:
            _see_own_loss(current, returned.loss)
        if returned.imbalance is not None:
            # accelerate may hand out a copy of it, while the gradient goes through the model's own loss.
            for loss in (returned.imbalance, returned.loss):
                on_gradient(loss, lambda _: setattr(current, "balances", True))


def _autocasts(model: nn.Module) -> bool:
    return torch.is_autocast_enabled(next(model.parameters()).device.type)


def _see_logits(current: Pass, logits: Tensor, kept: Tensor, returned: Returned) -> None:
    outputs, (num_rows, length) = current.outputs, current.inputs.ids.shape

    def by_row(tensor: Tensor) -> Tensor:
        return (returned.arrange or gathered)(tensor).reshape(num_rows, len(kept), -1)

    def added_to(earlier: Tensor | None, values: Tensor) -> Tensor:
        whole = _spread(values.to("cpu", torch.float32, copy=True), kept, length, 0.0)
        return whole if earlier is None else whole.add_(earlier)

    values = by_row(logits)
    current.sink.logits(values, current.inputs.tokens[:, kept])
    outputs.logits = added_to(outputs.logits, values)
    outputs.nodes += (logits.grad_fn,)
    current.uses_own_loss = not returned.are_scores
    current.is_finite &= not outputs.logits.max().isnan()

    def reached(gradient: Tensor) -> None:
        outputs.logit_gradient = whole = added_to(outputs.logit_gradient, by_row(gradient))
        if returned.are_scores:  # the label is the class that the loss favours
            current.given = whole.argmin(-1).masked_fill(~whole.any(-1), IGNORED)
        elif current.uses_own_loss:
            current.inferred = targets_from_gradient(whole, current.inputs.next_ids)

    on_gradient(logits, reached)


def _see_token_losses(current: Pass, scores: Tensor, sign: int) -> None:
    def as_losses(values: Tensor) -> Tensor:
        padding = current.inputs.ids.shape[1] - values.shape[1]
        return F.pad(sign * values.detach().float().cpu(), (0, padding))

    current.outputs.token_losses = as_losses(scores)
    current.outputs.nodes += (scores.grad_fn,)
    on_gradient(scores, lambda gradient: setattr(current.outputs, "token_weights", as_losses(gradient)))


def _see_own_loss(current: Pass, loss: Tensor) -> None:
    outputs, value = current.outputs, gathered(loss).item()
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
            outputs.own_loss_part = gathered(gradient).item() * value

    on_gradient(loss, reached)


def _spread(values: Tensor, kept: Tensor, length: int, filler: float) -> Tensor:
    """`values` with a place for every position, if they are of the kept positions alone."""
    if values.shape[1] == length:
        return values
    whole = values.new_full((len(values), length, *values.shape[2:]), filler)
    return whole.index_copy_(1, kept, values)


def gathered(tensor: Tensor) -> Tensor:
    """All of an activation. The ranks of a DTensor's mesh are at the same point of the same pass."""
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def as_hook(method: Callable[..., None]) -> Callable[..., None]:
    """A module's hook, which `torch.compile` leaves out."""
    # A deep copy of a model would copy the object behind a bound method, but shares a plain function.
    return torch.compiler.disable(ours(lambda *arguments: method(*arguments)))


def on_gradient(tensor: Any, callback: Callable[[Tensor], None]) -> None:
    if isinstance(tensor, Tensor) and tensor.requires_grad:
        tensor.register_hook(ours(lambda gradient: None if gradient is None else callback(gradient)))
