"""The Hugging Face model as the reference: in fp64 for the truth, in the cell's dtype for the floor."""

import re
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from runners.cell import Cell
from runners.errors import unknown
from runners.judge.assemble import assemble
from runners.judge.kinks import AtKinks
from runners.judge.precise import StayInFloat64
from runners.judge.streamed_model import build_streamed
from runners.judge.streaming import streams_reference
from runners.judge.user_objective import linearise
from runners.models.adapters import add_adapter, merged_parameters
from runners.models.batch import Batch, Microbatch
from runners.models.calls import autocast, divided_loss, loss_inputs, reference_inputs
from runners.models.config import EAGER_KERNELS, load_config
from runners.models.load import load_pretrained
from runners.models.objective import balancing_weights, loss_weights
from runners.models.routers import FollowRouting, logits_and_counts
from runners.models.source import Source
from runners.models.wrapped_names import plain_parameters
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
        self._wrapper: Any = None  # peft's
        self.model = (
            build_streamed(cell.model, source, device, self._dtype_of)
            if streams_reference(cell)
            else self._load(source)
        )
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
        self.parameters = dict(plain_parameters(self.model, source.canonical))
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

    @torch.no_grad()
    def set_weights(self, masters: Mapping[str, Tensor]) -> None:
        for name, master in masters.items():
            self.parameters[name].copy_(master.to(self._source.dtype_of(name)))

    def merge(self, masters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The model's weights, with the adapter merged in at these values. It cannot run afterwards."""
        self.set_weights(masters)
        merged = merged_parameters(self._wrapper, self._source.canonical)
        return {name: each.detach().to("cpu", torch.float64) for name, each in merged.items()}

    def _load(self, source: Source) -> PreTrainedModel:
        described = self.cell.model
        model = load_pretrained(
            described, source, load_config(described), dtype=source.dtype, **EAGER_KERNELS
        )
        if described.adapter:
            self._wrapper = add_adapter(model, described.adapter.config)
        model.to(self.device)
        # Only the parameters are cast, because `model.to(dtype)` would also round RoPE's frequency buffers.
        for name, parameter in plain_parameters(model, source.canonical):
            is_loaded = name not in source.adapter and parameter.dtype == source.dtype_of(name)
            values = parameter.data if is_loaded else source.read(name)
            parameter.data = values.to(self.device, self._dtype_of(name), copy=True)
            parameter.requires_grad_(described.traits.parameters[name].trains)
        return model

    def _passes(
        self,
        batch: Batch,
        sink: Sink,
        routing: Routing,
        kinks: AtKinks | None = None,
        with_loss: bool = False,
    ) -> Iterator[tuple[Microbatch, Any]]:
        max_rows = _MAX_ROWS if self.cell.num_steps else len(batch.documents)
        for microbatch in batch.alone(max_rows, _MAX_TOKENS):
            for name, router in self._routers.items():
                router.counts = routing[name][microbatch.tokens.flatten()] if routing else None
            moved = microbatch.to(self.device)
            inputs = reference_inputs(self.model, moved)
            if with_loss:
                inputs |= loss_inputs(self.cell.model.traits.behaviour.loss_call, moved, batch.num_labels)
            with (
                self._taps.watching(sink, microbatch.tokens),
                StayInFloat64() if self.exact else autocast(self.cell, self.device),
                kinks or nullcontext(),
            ):
                output = self.model(**inputs)
            yield microbatch, output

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
        self.gradients = {
            name: torch.zeros_like(self.parameters[name], dtype=wide) for name in self._source.trained
        }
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
            if cell.backend.accumulate_in_fp32:
                self._move_gradients(loss_scale)
        self._move_gradients(loss_scale)
        sink.loss(total)
        norm = torch.nn.utils.get_total_norm(self.gradients.values()).item()
        sink.grad_norm(norm)
        return norm

    @torch.no_grad()
    def token_losses(self, batch: Batch, routing: Routing, temperature: float = 1.0) -> Tensor:
        losses = torch.zeros(batch.num_tokens, dtype=torch.float64)
        for microbatch, output in self._passes(batch, Sink(()), routing):
            losses[microbatch.tokens] = self._losses(output.logits / temperature, microbatch).to(losses)
        return losses

    def _initial_losses(self, batch: Batch) -> Tensor:
        now = {name: self.parameters[name].detach().clone() for name in self._source.trained}
        self.set_weights({name: self._source.read(name) for name in now})
        losses = self.token_losses(batch, {})
        self.set_weights(now)
        return losses

    def _own_routing(self, batch: Batch) -> Routing:
        self.forward(batch, sink := Sink({Kind.ROUTING}), {})
        recording, shape = Recording.of(sink), (batch.num_tokens, self.cell.model.traits.num_experts)
        return {name: assemble(recording.pieces(Kind.ROUTING, name), shape).values for name in self._routers}

    def _move_gradients(self, loss_scale: float) -> None:
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                self.gradients[name].add_(parameter.grad, alpha=1 / loss_scale)
            parameter.grad = None


def extra_taps(cell: Cell, names: Mapping[str, object]) -> list[str]:
    """The HF modules that the backend's `taps` add to the usual ones."""
    wanted: dict[str, str] = {}
    for pattern in cell.backend.taps.values():
        if not (matched := match_taps({pattern: pattern}, names)):
            raise unknown("HF module in taps", pattern, (re.sub(r"\b\d+\b", "*", name) for name in names))
        wanted |= matched
    return [name for name in wanted if name not in cell.model.traits.tapped_modules]
