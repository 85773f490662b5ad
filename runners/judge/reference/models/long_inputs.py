"""Runs the model's own attention and head on a few positions at a time, so that neither is held whole."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from runners.jobs import footprint
from runners.judge.reference.models.fp64 import StayInFloat64
from runners.models.batch import Microbatch
from runners.models.hf.calls import accepted
from runners.traits import Traits

_IN_PARTS = "matrix_in_parts"


@dataclass(frozen=True)
class _Mask:
    """What the model asked of its mask. For 32,768 tokens, the mask itself takes 8 GiB."""

    arguments: dict[str, Any]
    scores_at_once: int

    def rows(self, first: int, count: int) -> Tensor:
        offset = self.arguments.get("q_offset", 0) + first
        return eager_mask(**self.arguments | {"q_length": count, "q_offset": offset})


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Mask, **options: Any
) -> Any:
    eager, dtypes = sys.modules[type(module).__module__].eager_attention_forward, (key.dtype, value.dtype)
    # Keep the attention's own parameters, such as sinks: streaming unloads them before the recomputation.
    own_weights = dict(module._parameters)
    if needs_gradient := torch.is_grad_enabled():
        # So that the parts' gradients are summed in fp32, as within one matrix product.
        key, value = (tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in (key, value))

    def attend(first: int, rows: Tensor) -> Tensor:
        # The backward pass runs this again, outside the modes of the forward one.
        with (
            StayInFloat64() if rows.dtype == torch.float64 else nullcontext(),
            patch.dict(module._parameters, own_weights),
        ):
            mask = attention_mask.rows(first, rows.shape[2])
            seen = (mask.amax(-2) == 0).flatten(0, -2).any(0).nonzero()
            keys = slice(int(seen[0]), int(seen[-1]) + 1)
            seen_keys, seen_values = key[:, :, keys].to(dtypes[0]), value[:, :, keys].to(dtypes[1])
            return eager(module, rows, seen_keys, seen_values, mask[..., keys], **options)[0]

    run: Callable[..., Tensor] = (
        partial(checkpoint, attend, use_reentrant=False) if needs_gradient else attend
    )
    count = max(1, attention_mask.scores_at_once // (query.shape[:2].numel() * key.shape[2]))
    outputs = [run(part * count, rows) for part, rows in enumerate(query.split(count, 2))]
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(_IN_PARTS, _attend)


@contextmanager
def attention_in_parts(model: PreTrainedModel, scores_at_once: int) -> Iterator[None]:
    AttentionMaskInterface.register(_IN_PARTS, lambda **arguments: _Mask(arguments, scores_at_once))
    model.config._attn_implementation = _IN_PARTS
    try:
        yield
    finally:
        model.config._attn_implementation = "eager"


class HeadInParts:
    """Runs the blocks once. Each later call of the model gets their output again, and runs only the head.

    The head is called through the model, since that may also scale or cap the logits.
    """

    def __init__(self, model: PreTrainedModel, body: nn.Module, inputs: dict[str, Any]) -> None:
        self._model, self._body, self._inputs = model, body, inputs
        self._output: Any = None
        self._hidden = torch.empty(0)

    def logits(self, positions: Tensor) -> Tensor:
        with self._replaying():
            return self._model(**self._inputs, logits_to_keep=positions).logits

    def finish_backward(self) -> None:
        """Each part's backward pass has stopped at the blocks' output. This goes on from there."""
        if (gradient := self._output.last_hidden_state.grad) is not None:
            self._hidden.backward(gradient)

    def _replaying(self) -> AbstractContextManager[Any]:
        forward = self._body.forward

        def once(*arguments: Any, **options: Any) -> Any:
            if self._output is None:
                self._output = forward(*arguments, **options)
                self._hidden = hidden = self._output.last_hidden_state
                self._output.last_hidden_state = hidden.detach().requires_grad_(hidden.requires_grad)
            return self._output

        return patch.object(self._body, "forward", once)


class Parts:
    """What of a model runs in parts. Each way is tried once on a few tokens, when an input first needs it.

    Some models edit the mask themselves, or have no head of the usual kind. Those run whole.
    """

    def __init__(
        self, model: PreTrainedModel, traits: Traits, device: torch.device, truths: "Parts | None"
    ) -> None:
        """The floor does as the truth does, since only fp64 can tell whether both ways are the same."""
        self._model, self._traits, self._tried = model, traits, truths or self
        self._inputs = accepted(
            model, {"input_ids": torch.arange(1, 7, device=device)[None], "use_cache": False}
        )

    def attention(self, length: int) -> AbstractContextManager[Any]:
        if length > footprint.FOOTPRINT.whole_attention_length and self._tried._splits_attention:
            return attention_in_parts(self._model, footprint.FOOTPRINT.scores_at_once)
        return nullcontext()

    def positions(self, microbatch: Microbatch) -> tuple[Tensor, ...]:
        """Those that the head takes at once."""
        num_rows, length = microbatch.tokens.shape
        size = max(1, footprint.FOOTPRINT.logits_at_once // (num_rows * self._traits.vocab_size))
        return torch.arange(length).split(size if size < length and self._tried._splits_head else length)

    def head(self, inputs: dict[str, Any]) -> HeadInParts:
        body = self._model.get_submodule(self._traits.anatomy.blocks.rpartition(".")[0])
        return HeadInParts(self._model, body, inputs)

    @cached_property
    def _splits_attention(self) -> bool:
        def logits() -> Tensor:
            with attention_in_parts(self._model, 1):
                return self._model(**self._inputs).logits

        # A vision tower would take this kernel too, and gives it no mask.
        is_plain = self._model._supports_attention_backend and not self._traits.vision
        return is_plain and self._gives_the_same(logits)

    @cached_property
    def _splits_head(self) -> bool:
        def logits() -> Tensor:
            head, positions = self.head(self._inputs), self._inputs["input_ids"][0] - 1
            return torch.cat([head.logits(part) for part in positions.split(4)], dim=1)

        return self._gives_the_same(logits)

    @torch.no_grad()
    def _gives_the_same(self, logits_in_parts: Callable[[], Tensor]) -> bool:
        with StayInFloat64():
            whole = self._model(**self._inputs).logits
            try:
                return bool((logits_in_parts() - whole).norm() <= 1e-9 * whole.norm())
            except Exception as error:  # each model fails in its own way
                print(f"matrix: this model does not run in parts: {error!r}")
                return False


class WholeParts(Parts):
    """For a model that is not called as transformers' causal LMs are."""

    _splits_attention = _splits_head = False
