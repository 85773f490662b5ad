"""Any Hugging Face decoder, cut into pipeline layers.

Families differ in what happens around their blocks: masks, RoPE, embedding scales, logit caps. Instead of
reimplementing that, this module runs it in copies of the model whose blocks are replaced by placeholders.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from torch import Tensor, nn
from transformers import PreTrainedModel

from runners.backends.deepspeed.config import model_options
from runners.backends.deepspeed.pipeline import Block, Feed, Step, call_plainly
from runners.backends.deepspeed.runtime import Reader
from runners.backends.hf.model import (
    buffer_pieces,
    configure,
    describe_kernels,
    report_token_losses,
    summed_loss,
    tap_model,
)
from runners.backends.protocol import Setup
from runners.models.batch import Microbatch
from runners.models.config import build_empty
from runners.observe.pieces import Piece
from runners.observe.sink import Sink


class _Slot(nn.Module):
    """A placeholder for a block. It records the arguments that the model passes to that block."""

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.arguments = args, kwargs
        return hidden_states


class _Given(nn.Module):
    """A placeholder for a module. It returns the `output` that was computed elsewhere and assigned to it."""

    def forward(self, *_args: Any, **_kwargs: Any) -> Tensor:
        return self.output


class HfLayers:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.names = setup, setup.traits.anatomy
        # This model has no weights yet. Each stage takes the modules that it needs from it and fills them.
        self.model = self._empty_model()
        self.details = describe_kernels(self.model.config)
        # The frame is a copy of the model that computes the blocks' arguments (masks, RoPE) and applies
        # whatever follows the head, such as a logit cap. Neither needs weights, so they are left at zero.
        self._frame = self._hollow_model()
        self._frame.set_submodule(self.names.head, _Given())
        _materialize(self._frame, setup)
        self._framed: Microbatch | None = None
        self._owned: dict[str, nn.Module] = {}

    def _empty_model(self) -> PreTrainedModel:
        config, kernels = configure(self.setup, model_options(self.setup))
        # The stages pass no router logits on, and the model's balancing loss crashes without any.
        config.output_router_logits = False
        return build_empty(config, self.setup.cell.model.trust_remote_code, dtype=self.setup.dtype, **kernels)

    def _hollow_model(self) -> PreTrainedModel:
        model = self._empty_model()
        model.set_submodule(
            self.names.blocks, nn.ModuleList(_Slot() for _ in range(self.setup.traits.num_layers))
        )
        model.set_submodule(self.names.embedding, nn.Identity())
        model.set_submodule(self.names.final_norm, nn.Identity())
        return model

    def specs(self, feed: Feed) -> list[LayerSpec]:
        names = self.names
        embedding = Step, feed, partial(self._take, names.embedding), call_plainly
        first, last = (
            LayerSpec(*embedding),
            LayerSpec(Step, feed, partial(self._take, names.head), self._call_head),
        )
        if self.setup.traits.tied:
            tie = partial(TiedLayerSpec, "embedding", *embedding, tied_weight_attr=["inner.weight"])
            first, last = tie(), tie(forward_fn=lambda step, flow: step(flow, self._call_tied_head))
        blocks = [
            LayerSpec(Block, feed, partial(self._take, f"{names.blocks}.{i}"), partial(self._call_block, i))
            for i in range(self.setup.traits.num_layers)
        ]
        stem = LayerSpec(Step, feed, self._take_stem, _call_stem)
        norm = LayerSpec(Step, feed, partial(self._take, names.final_norm), call_plainly)
        return [first, stem, *blocks, norm, last]

    def _take(self, name: str) -> nn.Module:
        return self._own(name, self.model.get_submodule(name))

    def _take_stem(self) -> nn.Module:
        """All that comes between the token embedding and the first block, such as learned positions."""
        return self._own(self.model.base_model_prefix, self._hollow_model().base_model)

    def _own(self, prefix: str, module: nn.Module) -> nn.Module:
        _materialize(module, self.setup)
        for name, parameter in module.named_parameters(prefix):
            self.setup.source.fill(Piece(self.setup.source.canonical[name], parameter))
        for piece in buffer_pieces(self.setup, module.named_buffers(prefix)):
            self.setup.source.fill(piece)
        self._owned[prefix] = module
        return module

    def _call_block(self, layer: int, block: nn.Module, hidden: Tensor, microbatch: Microbatch) -> Tensor:
        if self._framed is not microbatch:
            with torch.no_grad():
                _call_stem(self._frame.base_model, hidden, microbatch)
            self._framed = microbatch
        args, kwargs = self._frame.get_submodule(self.names.blocks)[layer].arguments
        output = block(hidden, *args, **kwargs)
        return output[0] if isinstance(output, tuple) else output

    def _call_head(self, head: Any, hidden: Tensor, microbatch: Microbatch) -> Tensor:
        self._frame.get_submodule(self.names.head).output = head(hidden)
        self._framed = None
        return self._frame(inputs_embeds=hidden.detach(), use_cache=False).logits

    def _call_tied_head(self, embedding: nn.Module, hidden: Tensor, microbatch: Microbatch) -> Tensor:
        return self._call_head(partial(nn.functional.linear, weight=embedding.weight), hidden, microbatch)

    def finish(self, module: PipelineModule, feed: Feed) -> None:
        self.setup.after_build(module)
        modules = {
            name: child
            for prefix, owned in self._owned.items()
            if prefix != self.model.base_model_prefix
            for name, child in owned.named_modules(prefix=prefix)
        }
        tap_model(modules, self.setup, feed.taps)

    def pieces(self, read: Reader) -> Iterator[Piece]:
        for prefix, module in self._owned.items():
            for name, parameter in module.named_parameters(prefix):
                if found := read(parameter):
                    yield Piece(self.setup.source.canonical.get(name, name), found[0], held=found[1])

    def buffers(self) -> Iterator[Piece]:
        for prefix, module in self._owned.items():
            yield from buffer_pieces(self.setup, module.named_buffers(prefix))

    def loss(self, logits: Tensor, microbatch: Microbatch, sink: Sink) -> Tensor:
        sink.logits(logits, microbatch.tokens)
        report_token_losses(self.model, logits, microbatch, sink)
        return summed_loss(self.model, logits, microbatch.labels)


def _materialize(module: nn.Module, setup: Setup) -> None:
    """Allocate zeroed parameters on the device. `Module.to_empty` would also wipe the buffers' values."""
    for child in module.modules():
        for name, parameter in list(child.named_parameters(recurse=False)):
            setattr(child, name, nn.Parameter(torch.zeros_like(parameter, device=setup.device)))
    module.to(setup.device)


def _call_stem(stem: nn.Module, embedded: Tensor, microbatch: Microbatch) -> Tensor:
    masks = {"attention_mask": microbatch.attention_mask, "position_ids": microbatch.position_ids}
    return stem(inputs_embeds=embedded, use_cache=False, **masks).last_hidden_state
