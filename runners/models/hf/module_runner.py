"""Runs a Hugging Face decoder one module at a time, as a pipeline must.

Families differ in what happens around their blocks: masks, RoPE, embedding scales, logit caps. Instead of
reimplementing that, this module runs it in copies of the model whose blocks are replaced by placeholders.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from runners.models.batch import Microbatch
from runners.models.hf.calls import accepted
from runners.traits import Traits


class _Slot(nn.Module):
    """A placeholder for a block. It records the arguments that the model passes to that block."""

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


class _Given(nn.Module):
    """A placeholder for the head. It returns the `output` that was computed elsewhere and assigned to it."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.weight = torch.empty(
            0, dtype=head.weight.dtype
        )  # some models cast the head's input to its dtype

    def forward(self, *_args: Any, **_kwargs: Any) -> Tensor:
        return self.output


class ModuleRunner:
    """Computes the blocks' arguments (masks, RoPE), and applies whatever follows the head, such as a cap."""

    def __init__(self, build: Callable[[], PreTrainedModel], traits: Traits, device: torch.device) -> None:
        """`build` makes the model with no weights."""
        self._build, self._traits, self._names = build, traits, traits.anatomy
        self._model = self._hollow_model()
        self._model.set_submodule(self._names.head, _Given(self._model.get_submodule(self._names.head)))
        # None of this needs weights, so they are left at zero.
        materialize(self._model, device)
        self._framed: Microbatch | None = None

    def _hollow_model(self) -> PreTrainedModel:
        model, names = self._build(), self._names
        model.config.output_router_logits = False  # its placeholders have no routers
        slots = (
            _Slot(block, self._traits.behaviour.block_outputs) for block in model.get_submodule(names.blocks)
        )
        model.set_submodule(names.blocks, nn.ModuleList(slots))
        for name in filter(None, (names.embedding, names.final_norm)):
            model.set_submodule(name, nn.Identity())
        return model

    def new_stem(self) -> nn.Module:
        """All that comes between the token embedding and the first block, such as learned positions."""
        return self._hollow_model().get_submodule(self._names.stack)

    def call_block(self, layer: int, block: nn.Module, hidden: Tensor, microbatch: Microbatch) -> Tensor:
        if self._framed is not microbatch:
            with torch.no_grad():
                call_stem(self._model.get_submodule(self._names.stack), hidden, microbatch)
            self._framed = microbatch
        args, kwargs = self._model.get_submodule(self._names.blocks)[layer].arguments
        output = block(hidden, *args, **kwargs)
        return output[0] if isinstance(output, tuple | list) else output

    def call_head(self, head: Any, hidden: Tensor, _microbatch: Microbatch) -> Tensor:
        self._model.get_submodule(self._names.head).output = head(hidden)
        self._framed = None
        return self._model(
            **accepted(self._model, {"inputs_embeds": hidden.detach(), "use_cache": False})
        ).logits

    def call_tied_head(self, embedding: nn.Module, hidden: Tensor, microbatch: Microbatch) -> Tensor:
        return self.call_head(
            lambda values: nn.functional.linear(values, embedding.weight), hidden, microbatch
        )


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
