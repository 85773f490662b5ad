"""The Hugging Face model as the reference: in fp64 for the truth, in the cell's dtype for the floor."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runners.cell import Cell
from runners.errors import unknown
from runners.jobs import footprint
from runners.jobs.footprint import is_large
from runners.judge.assemble import assemble
from runners.judge.floors.kinks import AtKinks
from runners.judge.reference.fp64 import StayInFloat64
from runners.judge.reference.held_weights import HeldWeights
from runners.judge.reference.long_inputs import Parts
from runners.judge.reference.recorded_gradient import RecordedGradient
from runners.judge.reference.streamed_weights import StreamedWeights
from runners.judge.reference.user_objective import linearise
from runners.models.batch import Batch, Microbatch
from runners.models.checkpoint.source import Source
from runners.models.hf.calls import autocast, divided_loss, loss_inputs, reference_inputs
from runners.models.hf.routers import FollowRouting, logits_and_counts
from runners.models.hf.taps import emit_hf_layer, tap_hf_modules
from runners.models.training.token_weights import balancing_weights, loss_weights
from runners.observe import spill
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.observe.sink import Sink
from runners.observe.taps import Emit, Taps
from runners.observe.user_taps import match_taps

Routing = Mapping[str, Tensor]  # for each router's name, its choices as [tokens, experts]
# Microbatches are kept small so that the floor accumulates its gradients, and therefore rounds them, about as
# often as an engine does.
_MAX_ROWS, _MAX_TOKENS = 4, 2048


class ReferenceModel:
    def __init__(
        self, cell: Cell, source: Source, device: torch.device, truth: "ReferenceModel | None" = None
    ) -> None:
        """Given the truth, this is its floor."""
        self.cell, self.device, self.exact = cell, device, truth is None
        self._source = source
        self.weights = (StreamedWeights if is_large(cell) else HeldWeights)(
            cell, source, device, self._dtype_of
        )
        self.model = self.weights.model
        self.model.eval()
        self.model.config.output_router_logits = False  # `backward` adds the balancing loss itself
        if self.exact:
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
        self.parts: Parts = Parts(self.model, traits, device, truth.parts if truth else None)
        self._router_logits: dict[str, Tensor] = {}  # of the last pass, still in autograd's graph
        for name in traits.routers:
            self._taps.on_output(modules[name], Kind.ROUTING, self._watch_router(name))
        self.gradients: dict[str, Tensor] = {}
        self.recorded: RecordedGradient | None = None  # in place of a loss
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

    def _passes(
        self,
        batch: Batch,
        sink: Sink,
        routing: Routing,
        kinks: AtKinks | None = None,
        with_loss: bool = False,
    ) -> Iterator[tuple[Microbatch, Any]]:
        """Each microbatch with the model's output; or each part of one, if its logits are too many."""
        for microbatch, parts in self._microbatches(batch):
            attention = self.parts.attention(microbatch.tokens.shape[1])
            for name, router in self._routers.items():
                router.counts = routing[name][microbatch.tokens.flatten()] if routing else None
            moved = microbatch.to(self.device)
            inputs = reference_inputs(self.model, moved)
            if with_loss:
                inputs |= loss_inputs(self.cell.model.traits.behaviour.loss_call, moved, batch.num_labels)
            with attention:
                if len(parts) == 1:
                    with self._running(sink, microbatch, kinks):
                        output = self.model(**inputs)
                    yield microbatch, output
                    continue
                head = self.parts.head(inputs)
                for positions in parts:
                    with self._running(sink, microbatch, kinks):
                        logits = head.logits(positions.to(self.device))
                    yield microbatch.at(positions), SimpleNamespace(logits=logits)
                head.finish_backward()
                self.weights.end_pass()

    def _microbatches(self, batch: Batch) -> list[tuple[Microbatch, tuple[Tensor, ...]]]:
        """Each with the positions that its head takes at once."""
        cell, objective = self.cell, self.cell.objective
        max_rows = _MAX_ROWS if cell.num_steps else len(batch.documents)
        if is_large(cell) and (cell.backend.accumulate_in_fp32 or cell.dtype.num_bytes == 4):
            max_rows = footprint.FOOTPRINT.streamed_rows  # a sum in fp32 adds no rounding to speak of
        # The model's own loss needs all logits, and a balancing loss goes back together with the other one.
        is_whole = torch.is_grad_enabled() and (objective.is_models_own or objective.balances)
        return [
            (each, (each.tokens[0],) if is_whole else self.parts.positions(each))
            for each in batch.alone(max_rows, _MAX_TOKENS)
        ]

    def _summed_wide(self, batch: Batch) -> list[str]:
        """The gradients not summed in their own dtype. An engine rounds the head's once for all parts."""
        if self.cell.backend.accumulate_in_fp32:
            return list(self._source.trained)
        is_split = any(len(parts) > 1 for _, parts in self._microbatches(batch))
        head = f"{self.cell.model.traits.anatomy.head}."
        return [first for name, first in self._source.canonical.items() if is_split and name.startswith(head)]

    @contextmanager
    def _running(self, sink: Sink, microbatch: Microbatch, kinks: AtKinks | None) -> Iterator[None]:
        with (
            self.weights.running(),
            self._taps.watching(sink, microbatch.tokens),
            StayInFloat64() if self.exact else autocast(self.cell, self.device),
            kinks or nullcontext(),
        ):
            yield
        for router in self._routers.values():
            router.counts = None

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
        if self.recorded:
            weights = self.recorded.weights
        elif cell.objective.function:
            own = linearise(cell, batch, self.token_losses(batch, routing), self._initial_losses(batch))
            weights = own.weights
        weights = (loss_weights(cell, batch) if weights is None else weights).to(self.device)
        self.loss_gain = weights.abs().sum().item() if own else 1.0
        if cell.objective.balances:
            balancing = balancing_weights(cell, batch, routing)
        self.gradients = {}
        self.weights.start_gradients(wide, loss_scale, self._summed_wide(batch))
        total = own.loss if own else 0.0
        for microbatch, output in self._passes(batch, sink, routing, kinks, cell.objective.is_models_own):
            losses, tokens = self._losses(output.logits, microbatch), microbatch.tokens.flatten()
            sink.token_losses(losses, microbatch.labelled_tokens)
            loss = losses.flatten().double() @ weights[tokens]
            if self.recorded:
                loss = loss + self.recorded.product_with(output.logits.flatten(0, 1).to(wide), tokens)
            elif cell.objective.is_models_own:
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
