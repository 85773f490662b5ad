"""The Hugging Face model as the reference: in fp64 for the truth, in the cell's dtype for the floor."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runners import footprint
from runners.cell import Cell
from runners.errors import unknown
from runners.footprint import is_large
from runners.judge.assemble import assemble
from runners.judge.held_weights import HeldWeights
from runners.judge.kinks import AtKinks
from runners.judge.long_inputs import HeadInParts, attention_in_parts
from runners.judge.precise import StayInFloat64
from runners.judge.streamed_weights import StreamedWeights
from runners.judge.user_objective import linearise
from runners.models.batch import Batch, Microbatch
from runners.models.calls import autocast, divided_loss, loss_inputs, reference_inputs
from runners.models.objective import balancing_weights, loss_weights
from runners.models.routers import FollowRouting, logits_and_counts
from runners.models.source import Source
from runners.observe import spill
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.observe.sink import Sink
from runners.observe.taps import Emit, Taps, emit_hf_layer, tap_hf_modules
from runners.observe.user_taps import match_taps

Routing = Mapping[str, Tensor]  # for each router's name, its choices as [tokens, experts]
# Microbatches are kept small so that the floor accumulates its gradients, and therefore rounds them, about as
# often as an engine does.
_MAX_ROWS, _MAX_TOKENS = 4, 2048


class ReferenceModel:
    def __init__(self, cell: Cell, source: Source, device: torch.device, exact: bool) -> None:
        self.cell, self.device, self.exact = cell, device, exact
        self._source = source
        self.weights = (StreamedWeights if is_large(cell) else HeldWeights)(
            cell, source, device, self._dtype_of
        )
        self.model = self.weights.model
        self.model.eval()
        self.model.config.output_router_logits = False  # `backward` adds the balancing loss itself
        if exact:
            for buffer in self.model.buffers():
                if buffer.is_floating_point():
                    buffer.data = buffer.data.double()
        modules = dict(self.model.named_modules())
        self._taps = Taps()
        tap_hf_modules(self._taps, modules, cell.model.traits)
        for name in extra_taps(cell, modules):
            self._taps.on_output(modules[name], Kind.LAYER, emit_hf_layer(name))
        traits = cell.model.traits
        self._routers = {name: FollowRouting(modules[name], traits.num_experts) for name in traits.routers}
        self._router_logits: dict[str, Tensor] = {}  # of the last pass, still in autograd's graph
        for name in traits.routers:
            self._taps.on_output(modules[name], Kind.ROUTING, self._watch_router(name))
        self.gradients: dict[str, Tensor] = {}
        self.loss_gain = 1.0  # how far the loss can move if every token's cross entropy moves by 1

    def _watch_router(self, name: str) -> Emit:
        def emit(sink: Sink, output: tuple[Tensor, ...], tokens: Tensor) -> None:
            router, self._router_logits[name] = self._routers[name], logits_and_counts(output)[0]
            for kind, scores in (
                (Kind.ROUTER_SCORES, router.scores),
                (Kind.GROUP_SCORES, router.group_scores),
            ):
                if scores is not None:
                    # Some routers rule experts out with minus infinity, which has no error to measure.
                    sink.by_token(kind, name, scores.clamp(min=-1e4).view(*tokens.shape, -1), tokens)

        return emit

    def _dtype_of(self, name: str) -> torch.dtype:
        return torch.float64 if self.exact else self._source.dtype_of(name)

    def merge(self, masters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The model's weights, with the adapter merged in at these values. It cannot run afterwards."""
        self.weights.set(masters)
        return self.weights.merged()

    def _passes(
        self,
        batch: Batch,
        sink: Sink,
        routing: Routing,
        kinks: AtKinks | None = None,
        with_loss: bool = False,
    ) -> Iterator[tuple[Microbatch, Any]]:
        """Each microbatch with the model's output; or each part of one, if its logits are too many."""
        max_rows = _MAX_ROWS if self.cell.num_steps else len(batch.documents)
        for microbatch in batch.alone(max_rows, _MAX_TOKENS):
            for name, router in self._routers.items():
                router.counts = routing[name][microbatch.tokens.flatten()] if routing else None
            moved = microbatch.to(self.device)
            inputs = reference_inputs(self.model, moved)
            if with_loss:
                inputs |= loss_inputs(self.cell.model.traits.behaviour.loss_call, moved, batch.num_labels)
            if with_loss or len(parts := self._parts_for_head(microbatch)) == 1:
                with self._running(sink, microbatch, kinks):
                    output = self.model(**inputs)
                yield microbatch, output
                continue
            head = HeadInParts(self.model, self.model.get_decoder(), inputs)
            for positions in parts:
                with self._running(sink, microbatch, kinks):
                    logits = head.logits(positions.to(self.device))
                yield microbatch.at(positions), SimpleNamespace(logits=logits)
            head.finish_backward()

    def _parts_for_head(self, microbatch: Microbatch) -> tuple[Tensor, ...]:
        num_rows, length = microbatch.tokens.shape
        size = max(1, footprint.FOOTPRINT.logits_at_once // (num_rows * self.cell.model.traits.vocab_size))
        # A balancing loss goes back through the blocks together with each loss.
        is_whole = size >= length or (self.cell.objective.balances and torch.is_grad_enabled())
        is_whole = is_whole or "logits_to_keep" not in inspect.signature(self.model.forward).parameters
        return torch.arange(length).split(length if is_whole else size)

    @contextmanager
    def _running(self, sink: Sink, microbatch: Microbatch, kinks: AtKinks | None) -> Iterator[None]:
        with (
            self.weights.running(),
            attention_in_parts(self.model, microbatch.tokens.shape[1]),
            self._taps.watching(sink, microbatch.tokens),
            StayInFloat64() if self.exact else autocast(self.cell, self.device),
            kinks or nullcontext(),
        ):
            yield

    @torch.no_grad()
    def forward(self, batch: Batch, sink: Sink, routing: Routing) -> None:
        for microbatch, output in self._passes(batch, sink, routing):
            sink.logits(output.logits, microbatch.tokens)
            if sink.wants(Kind.TOKEN_LOSS):
                sink.token_losses(self._losses(output.logits, microbatch), microbatch.labelled_tokens)

    def _losses(self, logits: Tensor, microbatch: Microbatch) -> Tensor:
        wide = logits.flatten(0, 1).to(torch.float64 if self.exact else torch.float32)
        labels = microbatch.labels.to(self.device)
        return F.cross_entropy(wide, labels.flatten(), reduction="none").view_as(labels)

    def backward(
        self,
        batch: Batch,
        sink: Sink,
        routing: Routing,
        kinks: AtKinks | None = None,
        weights: Tensor | None = None,
    ) -> float:
        """Leave the objective's gradient in `gradients`, and return its norm.

        `weights` are the factors of the tokens' cross entropies, in place of the objective's own.
        """
        cell, loss_scale = self.cell, 1.0 if self.exact else self.cell.dtype.loss_scale
        wide = torch.float64 if self.exact else torch.float32
        balancing, own = {}, None
        if self._routers and not routing:
            # A router that follows lists its choices in another order, which would move each kink's place.
            routing = self._own_routing(batch)
        if cell.objective.function:
            own = linearise(cell, batch, self.token_losses(batch, routing), self._initial_losses(batch))
            weights = own.weights
        weights = (loss_weights(cell, batch) if weights is None else weights).to(self.device)
        self.loss_gain = weights.abs().sum().item() if own else 1.0
        if cell.objective.balances:
            balancing = balancing_weights(cell, batch, routing)
        self.gradients = {}
        self.weights.start_gradients(wide, loss_scale, cell.backend.accumulate_in_fp32)
        total = own.loss if own else 0.0
        for microbatch, output in self._passes(batch, sink, routing, kinks, cell.objective.is_models_own):
            losses, tokens = self._losses(output.logits, microbatch), microbatch.tokens.flatten()
            sink.token_losses(losses, microbatch.labelled_tokens)
            loss = losses.flatten().double() @ weights[tokens]
            if cell.objective.is_models_own:
                loss = divided_loss(
                    cell.model.traits.behaviour.loss_call, output, microbatch, batch.num_labels
                )
            imbalance = sum(
                (self._router_logits[name].to(wide).softmax(-1) * factors[tokens].to(self.device)).sum()
                for name, factors in balancing.items()
            )
            ((loss + imbalance) * loss_scale).backward()
            # Megatron only adds the balancing loss's gradient, and leaves it out of the loss that it reports.
            reported = imbalance if cell.objective.balancing_loss == "pooled" else 0
            total += ((0 if own else 1) * loss + reported).item()
            self.weights.end_pass()
        self.gradients = self.weights.take_gradients()
        sink.loss(total)
        # On the device, since a floor's norm has the rounding of the sum there.
        norm = torch.stack([each.to(self.device).norm() for each in self.gradients.values()]).norm().item()
        sink.grad_norm(norm)
        return norm

    @torch.no_grad()
    def token_losses(self, batch: Batch, routing: Routing, temperature: float = 1.0) -> Tensor:
        losses = torch.zeros(batch.num_tokens, dtype=torch.float64)
        for microbatch, output in self._passes(batch, Sink(()), routing):
            losses[microbatch.tokens] = self._losses(output.logits / temperature, microbatch).to(losses)
        return losses

    def _initial_losses(self, batch: Batch) -> Tensor:
        initial = {name: spill.keep(self._source.read(name)) for name in self.weights.masters}
        now = dict(self.weights.masters)
        self.weights.set(initial)
        losses = self.token_losses(batch, {})
        self.weights.set(now)
        return losses

    def _own_routing(self, batch: Batch) -> Routing:
        self.forward(batch, sink := Sink({Kind.ROUTING}), {})
        recording, shape = Recording.of(sink), (batch.num_tokens, self.cell.model.traits.num_experts)
        return {name: assemble(recording.pieces(Kind.ROUTING, name), shape).values for name in self._routers}


def extra_taps(cell: Cell, names: Mapping[str, object]) -> list[str]:
    """The HF modules that the backend's `taps` add to the usual ones."""
    wanted: dict[str, str] = {}
    for pattern in cell.backend.taps.values():
        if not (matched := match_taps({pattern: pattern}, names)):
            raise unknown("HF module in taps", pattern, (re.sub(r"\b\d+\b", "*", name) for name in names))
        wanted |= matched
    return [name for name in wanted if name not in cell.model.traits.tapped_modules]
