"""Runs a Hugging Face decoder one module at a time, as a pipeline must.

Families differ in what happens around their blocks: masks, RoPE, embedding scales, logit caps. Instead of
reimplementing that, this module runs it in copies of the model whose blocks are replaced by placeholders.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from runners.models.batch import Microbatch
from runners.models.hf.calls import accepted, main_output
from runners.traits import Traits


class _BlockPlaceholder(nn.Module):
    """Stands in for a block, and records the arguments that the model passes to it."""

    def __init__(self, block: nn.Module, num_outputs: int | None) -> None:
        super().__init__()
        self._num_outputs = num_outputs
        # Some models ask a block what kind it is.
        for key, value in vars(block).items():
            if isinstance(value, str | int):
                setattr(self, key, value)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.arguments = args, kwargs
        return (hidden_states, *[None] * (self._num_outputs - 1)) if self._num_outputs else hidden_states


class _HeadPlaceholder(nn.Module):
    """Stands in for the head, and returns the `output` that was computed elsewhere and assigned to it."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        # Some models cast the head's input to the dtype of its weight.
        self.weight = torch.empty(0, dtype=head.weight.dtype)

    def forward(self, *_args: Any, **_kwargs: Any) -> Tensor:
        return self.output


class ModuleRunner:
    """Computes the blocks' arguments (masks, RoPE), and applies whatever follows the head, such as a cap."""

    def __init__(self, build: Callable[[], PreTrainedModel], traits: Traits, device: torch.device) -> None:
        """`build` makes the model with no weights."""
        self._build = build
        self._names = traits.anatomy
        self._block_outputs = traits.behaviour.block_outputs
        self._model = self._hollow_model()
        head = self._model.get_submodule(self._names.head)
        self._model.set_submodule(self._names.head, _HeadPlaceholder(head))
        # None of this needs weights, so they are left at zero.
        materialize(self._model, device)
        self._prepared_for: Microbatch | None = None  # whose arguments the placeholders hold

    def _hollow_model(self) -> PreTrainedModel:
        """The model with placeholders for its blocks, and without its embedding and final norm."""
        model = self._build()
        model.config.output_router_logits = False  # its placeholders have no routers
        blocks = model.get_submodule(self._names.blocks)
        placeholders = [_BlockPlaceholder(block, self._block_outputs) for block in blocks]
        model.set_submodule(self._names.blocks, nn.ModuleList(placeholders))
        for name in filter(None, (self._names.embedding, self._names.final_norm)):
            model.set_submodule(name, nn.Identity())
        return model

    def new_stem(self) -> nn.Module:
        """All that comes between the token embedding and the first block, such as learned positions."""
        return self._hollow_model().get_submodule(self._names.stack)

    def call_block(self, layer: int, block: nn.Module, hidden: Tensor, microbatch: Microbatch) -> Tensor:
        if self._prepared_for is not microbatch:
            with torch.no_grad():
                call_stem(self._model.get_submodule(self._names.stack), hidden, microbatch)
            self._prepared_for = microbatch
        args, kwargs = self._model.get_submodule(self._names.blocks)[layer].arguments
        return main_output(block(hidden, *args, **kwargs))

    def call_head(self, head: Any, hidden: Tensor, _microbatch: Microbatch) -> Tensor:
        self._model.get_submodule(self._names.head).output = head(hidden)
        self._prepared_for = None  # the call below overwrites the placeholders' arguments
        inputs = accepted(self._model, {"inputs_embeds": hidden.detach(), "use_cache": False})
        return self._model(**inputs).logits

    def call_tied_head(self, embedding: nn.Module, hidden: Tensor, microbatch: Microbatch) -> Tensor:
        return self.call_head(lambda values: F.linear(values, embedding.weight), hidden, microbatch)


def call_stem(stem: nn.Module, embedded: Tensor, microbatch: Microbatch) -> Tensor:
    masks = {"attention_mask": microbatch.attention_mask, "position_ids": microbatch.position_ids}
    return stem(**accepted(stem, {"inputs_embeds": embedded, "use_cache": False, **masks}))[0]


def materialize(module: nn.Module, device: torch.device) -> None:
    """Allocate zeroed parameters on the device. `Module.to_empty` would also wipe the buffers' values."""
    for child in module.modules():
        for name, parameter in list(child.named_parameters(recurse=False)):
            zeros = torch.zeros_like(parameter, device=device)
            setattr(child, name, nn.Parameter(zeros, parameter.requires_grad))
    module.to(device)
