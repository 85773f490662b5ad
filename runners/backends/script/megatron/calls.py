"""The adapter for Megatron's GPTModel: finds the chunks that a script builds, and reads their calls."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from torch import Tensor, nn

from runners.backends.megatron import observe
from runners.backends.script.hosting.host import Host
from runners.backends.script.megatron.origin import Origin
from runners.backends.script.megatron.own_config import describe_and_stop
from runners.backends.script.megatron.packing import document_bounds
from runners.backends.script.megatron.settings import balancing_coefficient, other_settings
from runners.backends.script.megatron.vocabulary import Vocabulary
from runners.backends.script.megatron.weights import Chunks, MegatronTrainedModel
from runners.backends.script.passes.exchange import Exchange
from runners.backends.script.passes.rows import Inputs, by_name
from runners.backends.script.passes.watch import PassWatch, Returned, as_hook
from runners.backends.script.wrapping import around, ours
from runners.observe.taps import Taps
from runners.recipe import CannotFollow


class MegatronAdapter:
    def __init__(self, host: Host, watch: PassWatch, origin: Origin, objections: dict[str, str]) -> None:
        self._host, job = host, host.job
        self._cell, self._traits = job.cell, job.cell.model.traits
        self._folder, self._watch, self._objections = job.folder, watch, objections
        self._exchange, self._origin = Exchange(job.folder), origin
        self._models: list[Chunks] = []
        self._opened: dict[nn.Module, MegatronTrainedModel] = {}
        self._num_calls = Counter[nn.Module]()  # by chunk
        signature = inspect.signature(GPTModel.__init__)

        @around("__init__", GPTModel)
        def see_each_new_chunk(original: Callable[..., None], chunk: Any, *rest: Any, **more: Any) -> None:
            original(chunk, *rest, **more)
            call = signature.bind(chunk, *rest, **more)
            call.apply_defaults()
            self._see_chunk(chunk, call.arguments)

    def tap(self, taps: Taps, model: nn.Module) -> None:
        for chunk in model.children():
            observe.tap_modules(observe.globally_named(chunk), self._traits, taps, {})

    def open(self, model: nn.Module) -> MegatronTrainedModel:
        """Every rank opens it at the same step."""
        if model not in self._opened:
            self._opened[model] = MegatronTrainedModel(
                self._cell, model, self._origin, self._holds_on_any_rank
            )
        return self._opened[model]

    def _holds_on_any_rank(self, holds_here: bool) -> bool:
        self._exchange.post(f"vote-{dist.get_rank()}", {"holds": torch.tensor([holds_here])})
        votes = [self._exchange.fetch(f"vote-{rank}")["holds"] for rank in range(dist.get_world_size())]
        return any(votes)

    @ours
    def _see_chunk(self, chunk: Any, arguments: Mapping[str, Any]) -> None:
        self._host.splits |= _splits(chunk.config)
        if self._cell.model.is_own:
            describe_and_stop(self._folder, chunk.config, arguments)
        self._objections.update(other_settings(self._cell, chunk.config, arguments))
        self._watch.has_model = True
        # A stage that is built again belongs to another model, such as a reference.
        if not self._models or any(other.vp_stage == chunk.vp_stage for other in self._models[-1]):
            self._models.append(Chunks(chunk.config, Vocabulary(self._traits.vocab_size, chunk.vocab_size)))
        self._models[-1].append(chunk)
        number = len(self._models) - 1
        chunk.register_forward_pre_hook(as_hook(partial(self._start, number)), with_kwargs=True)
        chunk.decoder.register_forward_hook(as_hook(lambda *call: self._watch.see_hidden_states(call[-1])))
        if chunk.post_process:
            chunk.output_layer.register_forward_hook(as_hook(partial(self._see_logits, number)))
            chunk.register_forward_hook(as_hook(self._see_token_losses), with_kwargs=True)

    def _start(self, number: int, chunk: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        model = self._models[number]
        model.training = chunk.training
        can_train = self._watch.enters(model)
        if model.config.moe_input_jitter_eps == 0:  # as it is when the noise is off. Only None means none
            model.config.moe_input_jitter_eps = None
        if not can_train:
            if torch.is_grad_enabled() and self._cell.layout.pp > 1 and len(self._models) == 1:
                raise CannotFollow("a pipeline stage that is frozen altogether")
            return
        inputs = self._inputs(number, chunk, by_name(chunk, arguments, options))
        self._watch.begin(self, model, inputs, self._num_calls[chunk], has_head=chunk.post_process)
        self._num_calls[chunk] += 1
        if self._watch.current and (coefficient := balancing_coefficient(self._cell, chunk.config)):
            self._watch.current.balances = chunk.training
            model.config.router_aux_loss_coef = coefficient

    def _inputs(self, number: int, chunk: Any, named: Mapping[str, Any]) -> Inputs:
        """The later stages compute on the first one's tokens, whichever they are given."""
        group = parallel_state.get_pipeline_model_parallel_group()
        topic = f"tokens-{number}-{dist.get_global_rank(group, 0)}"
        if not chunk.pre_process:
            given = self._exchange.fetch(topic, reader=chunk)
            return Inputs(given["ids"], given["is_real"], given["starts_document"], has_positions=True)
        if named.get("decoder_input") is not None:
            raise CannotFollow("a model that is called with decoder_input in place of input_ids")
        inputs = Inputs.of(_as_in_transformers(named))
        if not chunk.post_process:
            tensors = {name: value for name, value in asdict(inputs).items() if isinstance(value, Tensor)}
            self._exchange.post(topic, tensors)
        return inputs

    def _see_logits(
        self, number: int, _layer: nn.Module, _arguments: Any, output: tuple[Tensor, Any]
    ) -> None:
        if not (current := self._watch.current):
            return
        vocabulary = self._models[number].vocabulary

        def arrange(values: Tensor) -> Tensor:
            if current.outputs.logits is None:
                return vocabulary.logits(current, values)
            return vocabulary.gradient(values)

        self._watch.see_outputs(Returned(current.inputs.own_positions, logits=output[:1], arrange=arrange))

    def _see_token_losses(
        self, chunk: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any], output: Any
    ) -> None:
        """Given labels, it returns their cross entropies. Which of them count shows in the gradient."""
        if self._watch.current and by_name(chunk, arguments, options).get("labels") is not None:
            self._watch.current.outputs.token_losses = output.detach().to("cpu", torch.float32, copy=True)


def _splits(config: Any) -> dict[str, int]:
    tp = parallel_state.get_tensor_model_parallel_world_size()
    return {
        "tp": tp,
        "pp": parallel_state.get_pipeline_model_parallel_world_size(),
        "vp": config.virtual_pipeline_model_parallel_size or 1,
        "cp": parallel_state.get_context_parallel_world_size(),
        "ep": parallel_state.get_expert_model_parallel_world_size(),
        "sp": tp > 1 and config.sequence_parallel,
    }


def _as_in_transformers(named: Mapping[str, Any]) -> dict[str, Any]:
    """Megatron's masks are true where those of transformers are false."""
    blocked, is_padding = named.get("attention_mask"), named.get("padding_mask")
    if is_padding is not None:
        blocked = is_padding if blocked is None else blocked.bool() | is_padding[:, None, None, :]
    return {
        "input_ids": named["input_ids"],
        "position_ids": named.get("position_ids"),
        "attention_mask": None if blocked is None else ~blocked.bool(),
        "cu_seq_lens_q": document_bounds(named.get("packed_seq_params")),
    }
