"""Hugging Face's class as the truth."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from runners.jobs import footprint
from runners.jobs.footprint import is_large
from runners.jobs.reference import ReferenceSpec
from runners.judge.assemble import assemble
from runners.judge.floors.kinks import AtKinks
from runners.judge.reference.extra_taps import extra_taps
from runners.judge.reference.losses.microbatch_loss import (
    TokenFactors,
    cross_entropies,
    zero_in_reference,
)
from runners.judge.reference.losses.recorded_gradient import RecordedGradient
from runners.judge.reference.losses.router_losses import RouterTerms, report_best_scores, routing_names
from runners.judge.reference.losses.user_objective import Scores
from runners.judge.reference.model import Routing
from runners.judge.reference.models.fp64 import StayInFloat64
from runners.judge.reference.models.held_weights import HeldWeights
from runners.judge.reference.models.long_inputs import Parts
from runners.judge.reference.models.streamed_weights import StreamedWeights
from runners.models.batch import Batch, Microbatch
from runners.models.checkpoint.source import Source
from runners.models.hf.calls import autocast, divided_loss, loss_inputs, reference_inputs
from runners.models.hf.routers import FollowRouting, logits_and_counts
from runners.models.hf.taps import emit_hf_layer, tap_hf_modules
from runners.observe import spill
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.observe.sink import Sink
from runners.observe.taps import Emit, Taps

# Microbatches are kept small so that the floor accumulates its gradients, and therefore rounds them, about as
# often as an engine does.
_MAX_ROWS, _MAX_TOKENS = 4, 2048


class HfModel:
    """A `ReferenceModel`. Given the `truth`, it is that one's floor."""

    def __init__(
        self, spec: ReferenceSpec, source: Source, device: torch.device, truth: "HfModel | None" = None
    ) -> None:
        self.spec = spec
        self.device = device
        self.exact = truth is None
        self._source, self._truth = source, truth
        self.weights = self._load()
        self.model = self.weights.model
        if self.exact:
            for buffer in self.model.buffers():
                if buffer.is_floating_point():
                    buffer.data = buffer.data.double()
        modules = dict(self.model.named_modules())
        self._taps = Taps()
        tap_hf_modules(self._taps, modules, spec.model.traits)
        for name in extra_taps(spec, modules):
            self._taps.on_output(modules[name], Kind.LAYER, emit_hf_layer(name))
        traits = spec.model.traits
        self._routers = {name: FollowRouting(modules[name], traits.num_experts) for name in traits.routers}
        self.parts: Parts = Parts(self.model, traits, device, truth.parts if truth else None)
        self._router_logits: dict[str, Tensor] = {}  # of the last pass, still in autograd's graph
        self._routing: Routing = {}  # that the current passes follow
        for name in traits.routers:
            self._taps.on_output(modules[name], Kind.ROUTING, self._watch_router(name))
        self._hidden_states = torch.empty(0)  # the last ones, likewise
        if traits.tapped_modules:
            modules[traits.tapped_modules[-1]].register_forward_hook(self._keep_hidden_states)
        self.gradients: dict[str, Tensor] = {}
        self.recorded: RecordedGradient | None = None  # in place of a loss
        self.factors: TokenFactors | None = None  # of the last backward pass from a function
        self.loss_gain = 1.0  # how far the loss can move if every token's cross entropy moves by 1

    def _load(self) -> HeldWeights | StreamedWeights:
        kind = StreamedWeights if is_large(self.spec) else HeldWeights
        weights = kind(self.spec, self._source, self.device, self._dtype_of)
        weights.model.eval()
        weights.model.config.output_router_logits = False  # `backward` adds the balancing loss itself
        return weights

    def _call(self, inputs: dict[str, Any]) -> Any:
        """An object with the `logits`."""
        return self.model(**inputs)

    def _inputs(self, microbatch: Microbatch) -> dict[str, Any]:
        return reference_inputs(self.model, microbatch)

    def weight(self, name: str) -> Tensor:
        return self.weights.weight(name)

    def set_weights(self, masters: Mapping[str, Tensor]) -> None:
        buffers = self._source.buffers
        self.weights.set({name: master for name, master in masters.items() if name not in buffers})
        for name in masters.keys() & buffers.keys():
            self.model.get_buffer(name).copy_(masters[name])

    def tapped_modules(self) -> list[nn.Module]:
        return [self.model.get_submodule(name) for name in self.spec.model.traits.tapped_modules]

    def _watch_router(self, name: str) -> Emit:
        def emit(sink: Sink, output: tuple[Tensor, ...], tokens: Tensor) -> None:
            router, self._router_logits[name] = self._routers[name], logits_and_counts(output)[0]
            for kind, scores in (Kind.ROUTER_SCORES, router.scores), (Kind.GROUP_SCORES, router.group_scores):
                if scores is not None:
                    # Some routers rule experts out with minus infinity, which has no error to measure.
                    sink.by_token(kind, name, scores.clamp(min=-1e4).view(*tokens.shape, -1), tokens)
            if self.spec.objective.routers.counts_best_scores:
                count = self.spec.model.traits.experts_per_token
                report_best_scores(sink, name, self._router_logits[name], tokens, self._routing, count)

        return emit

    def _keep_hidden_states(self, _module: nn.Module, _arguments: Any, output: Any) -> None:
        if self.recorded:
            self._hidden_states = output if isinstance(output, Tensor) else output[0]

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
        self._routing = routing
        for microbatch, parts in self._microbatches(batch):
            attention = self.parts.attention(microbatch.tokens.shape[1])
            for name, router in self._routers.items():
                router.counts = routing[name][microbatch.tokens.flatten()] if routing else None
            moved = microbatch.to(self.device)
            inputs = self._inputs(moved)
            if with_loss:
                inputs |= loss_inputs(self.spec.model.traits.behaviour.loss_call, moved, batch.num_labels)
            with attention:
                if len(parts) == 1:
                    with self._running(sink, microbatch, kinks):
                        output = self._call(inputs)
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
        spec, objective = self.spec, self.spec.objective
        max_rows = _MAX_ROWS if spec.runs_backward else len(batch.documents)
        # A sum in fp32 adds no rounding to speak of, so more rows then give the same floor.
        is_summed_wide = spec.accumulates_in_fp32 or spec.dtype.num_bytes == 4
        least_tokens = footprint.tokens_in_a_pass(spec) if is_summed_wide else 0
        # The model's own loss needs all logits, and a balancing loss goes back together with the other one.
        goes_past = self.recorded and self.recorded.goes_past_logits
        is_whole = torch.is_grad_enabled() and (
            objective.is_models_own or objective.has_router_loss or goes_past
        )
        return [
            (microbatch, (microbatch.tokens[0],) if is_whole else self.parts.positions(microbatch))
            for microbatch in batch.alone(max_rows, _MAX_TOKENS, least_tokens)
        ]

    def _summed_wide(self, batch: Batch) -> list[str]:
        """The gradients not summed in their own dtype. An engine rounds the head's once for all parts."""
        if self.spec.accumulates_in_fp32:
            return list(self._source.trained)
        is_split = any(len(parts) > 1 for _, parts in self._microbatches(batch))
        head = f"{self.spec.model.traits.anatomy.head}."
        return [first for name, first in self._source.canonical.items() if is_split and name.startswith(head)]

    @contextmanager
    def _running(self, sink: Sink, microbatch: Microbatch, kinks: AtKinks | None) -> Iterator[None]:
        with (
            self.weights.running(),
            self._taps.watching(sink, microbatch.tokens),
            StayInFloat64() if self.exact else autocast(self.spec, self.device),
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
        """The cross entropy [rows, length] of logits [rows, length, vocabulary]. It is 0 without a label."""
        return cross_entropies(self._tempered(logits), microbatch.labels.to(self.device))

    def _tempered(self, logits: Tensor) -> Tensor:
        wide, temperature = (
            logits.to(torch.float64 if self.exact else torch.float32),
            self.spec.objective.temperature,
        )
        return wide if temperature == 1 else wide / temperature

    def backward(
        self,
        batch: Batch,
        sink: Sink,
        routing: Routing,
        kinks: AtKinks | None = None,
        weights: Tensor | None = None,
    ) -> float:
        spec, loss_scale = self.spec, 1.0 if self.exact else self.spec.dtype.loss_scale
        wide = torch.float64 if self.exact else torch.float32
        if not routing.keys() >= set(routing_names(spec)):
            # A router that follows lists its choices in another order, which would move each kink's place.
            routing = self._completed_routing(batch, routing)
        if self.recorded:
            factors = TokenFactors(self.recorded.weights)
        elif spec.objective.is_another_loss:
            scores, exact = self._scores(batch, routing), self._truth.factors if self._truth else None
            factors = self.factors = TokenFactors.of_function(spec, batch, scores, self.initial_losses, exact)
        else:
            factors = TokenFactors.of_mean(spec, batch, weights)
        is_own, total, self.loss_gain = factors.value is not None, factors.value or 0.0, factors.gain
        of_routers = RouterTerms(spec, batch, routing, self.recorded)
        self.gradients = {}
        self.weights.start_gradients(wide, loss_scale, self._summed_wide(batch))
        for microbatch, output in self._passes(batch, sink, routing, kinks, spec.objective.is_models_own):
            losses, tokens = self._losses(output.logits, microbatch), microbatch.tokens.flatten()
            sink.token_losses(losses, microbatch.labelled_tokens)
            loss = factors.loss(spec.objective, microbatch, output.logits, losses)
            if self.recorded:
                loss = loss + self.recorded.product_with(output.logits, self._hidden_states, tokens)
            elif spec.objective.is_models_own:
                loss = divided_loss(
                    spec.model.traits.behaviour.loss_call, output, microbatch, batch.num_labels
                )
            imbalance = of_routers.loss(self._router_logits, tokens, wide)
            ((loss + imbalance + self._further_loss(microbatch, output, sink)) * loss_scale).backward()
            # Megatron only adds the gradients of these, and leaves them out of the loss that it reports.
            reported = imbalance if spec.objective.balancing_loss == "pooled" else 0
            # With the user's objective, `loss` only stands in for its gradient.
            total += float(torch.as_tensor(reported).detach()) if is_own else (loss + reported).item()
            self.weights.end_pass()
        self.gradients = self.weights.take_gradients()
        for name, direct in self.recorded.direct.items() if self.recorded else ():
            self.gradients[name] = self.gradients[name] + direct.to(self.gradients[name])
        sink.loss(total)
        # On the device, since a floor's norm has the rounding of the sum there.
        norm = torch.stack([grad.to(self.device).norm() for grad in self.gradients.values()]).norm().item()
        sink.grad_norm(norm)
        return norm

    def _further_loss(self, microbatch: Microbatch, output: Any, sink: Sink) -> Tensor | int:
        """That of another head, which the reported loss leaves out."""
        return 0

    def token_losses(self, batch: Batch, routing: Routing) -> Tensor:
        return self._scores(batch, routing).losses

    @torch.no_grad()
    def _scores(self, batch: Batch, routing: Routing) -> Scores:
        losses, normalisers = torch.zeros(2, batch.num_tokens, dtype=torch.float64)
        for microbatch, output in self._passes(batch, Sink(()), routing):
            logits = output.logits
            losses[microbatch.tokens] = self._losses(logits, microbatch).to(losses)
            normalisers[microbatch.tokens] = self._tempered(logits).logsumexp(-1).to(losses)
        return Scores(losses, normalisers)

    def initial_losses(self, batch: Batch) -> Tensor:
        zeroed = {name: self._source.read(name) for name in zero_in_reference(self.spec)}
        initial = {name: spill.keep(self._source.read(name)) for name in self.weights.masters}
        now = zeroed | self.weights.masters
        self.weights.set(initial | {name: torch.zeros_like(weight) for name, weight in zeroed.items()})
        losses = self.token_losses(batch, {})
        self.weights.set(now)
        return losses

    def _completed_routing(self, batch: Batch, given: Routing) -> Routing:
        self.forward(batch, sink := Sink({Kind.ROUTING}), given)
        recording, shape = Recording.of(sink), (batch.num_tokens, self.spec.model.traits.num_experts)
        names = routing_names(self.spec)
        return {name: assemble(recording.pieces(Kind.ROUTING, name), shape).values for name in names}
