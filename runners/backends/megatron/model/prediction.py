"""Megatron's head for multi-token prediction: its spec, its names in the truth, and its losses."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from runners.backends.megatron import internals, observe
from runners.backends.megatron.model.parameter_map import ParameterMap
from runners.backends.protocol import Setup
from runners.errors import UsageError
from runners.models.batch import IGNORED, Microbatch
from runners.models.training import prediction_head as head
from runners.observe.pieces import Kind
from runners.observe.sink import Sink
from runners.traits import Traits

_HEAD_KEY = re.compile(r"mtp\.layers\.(\d+)\.(\w+)\.(.*)")
_AROUND_BLOCK = {
    "enorm": head.EMBEDDING_NORM,
    "hnorm": head.HIDDEN_NORM,
    "eh_proj": head.PROJECTION,
    "final_layernorm": head.OUTPUT_NORM,
}


def head_spec(config: TransformerConfig, block_spec: Any, uses_engine: bool, vp_stage: int | None) -> Any:
    """None on a stage without the head."""
    if not config.mtp_num_layers:
        return None
    internals.prepare_prediction_head()
    spec = gpt_layer_specs.get_gpt_mtp_block_spec(config, block_spec, uses_engine, vp_stage=vp_stage)
    # Its own norms refuse what the blocks' would, such as sequence parallelism.
    norms = dict.fromkeys(("enorm", "hnorm", "layer_norm"), block_spec.layer_norm)
    for layer in spec.layer_specs if spec else ():
        layer.submodules = replace(layer.submodules, **norms)
    return spec


def with_head_modules(chunk: Any, modules: Mapping[str, nn.Module], traits: Traits) -> dict[str, nn.Module]:
    """The chunk's modules, with the head's blocks named as further layers of the decoder."""
    named = dict(modules)
    for number, layer in _head_layers(chunk, traits):
        if not chunk.pre_process:  # its embedding is only for the head, which gives it other tokens
            named.pop("embedding", None)
        block = next(child for child in layer.children() if isinstance(child, TransformerLayer))
        named |= dict(block.named_modules(prefix=f"decoder.layers.{number}"))
        named[f"decoder.layers.{number}.final_layernorm"] = layer.final_layernorm
    return named


def head_taps(chunk: Any, traits: Traits) -> dict[str, str]:
    """For those of `with_head_modules` that `layers` compares, their names in the truth."""
    ours = ("self_attention", "mlp", "final_layernorm")
    return {
        f"decoder.layers.{number}.{module}": name
        for number, _ in _head_layers(chunk, traits)
        for module, name in zip(ours, head.tapped_in_head(traits, number), strict=True)
    }


def _head_layers(chunk: Any, traits: Traits) -> list[tuple[int, Any]]:
    has_head = traits.prediction_layers and hasattr(chunk, "mtp")
    return list(zip(traits.prediction_layers, chunk.mtp.layers, strict=True)) if has_head else []


class MapWithHead(ParameterMap):
    def _hf_names(self, key: str, outer: list[int]) -> tuple[list[str], str]:
        match = _HEAD_KEY.fullmatch(key)
        if not (match and self._traits.prediction_layers):
            return super()._hf_names(key, outer)
        layer, module, rest = self._traits.num_layers + int(match[1]), match[2], match[3]
        if module not in _AROUND_BLOCK:
            return super()._hf_names(f"decoder.layers.{layer}.{rest}", outer)
        return [self._traits.anatomy.inside(layer, f"{_AROUND_BLOCK[module]}.{rest}")], module


class HeadLosses:
    """GPTModel computes the head's losses itself and returns none of them, so they are read on the way."""

    def __init__(self, setup: Setup, last_chunk: Any) -> None:
        self._setup, self._chunk, self._blocks = setup, last_chunk, head.head_blocks(setup.traits)
        self._is_per_token = setup.cell.objective.loss_mean == "tokens"
        # By block, its token losses times their gradients, which is what the engine has minimised.
        self._sums: dict[str, list[Tensor]] = defaultdict(list)
        if setup.trains and self._is_per_token and len(self._blocks) > 1 and internals.is_at_least("0.17"):
            raise UsageError(
                "The truth follows a per-token loss of several mtp_num_layers only as megatron-core 0.16 "
                "divides it. Set calculate_per_token_loss: false."
            )

    @contextmanager
    def reading(self, microbatch: Microbatch, sink: Sink) -> Iterator[dict[str, Any]]:
        """Yields the keyword arguments for one call of the model, which then still returns its logits."""
        if not self._blocks:
            yield {}
            return
        if torch.is_grad_enabled() and not self._is_per_token and (microbatch.tokens < 0).all():
            raise UsageError(
                "A microbatch has no rows, and the prediction head would divide by its labels. "
                "Choose a batch_size= that dp times microbatches= divides."
            )
        depths, cross_entropy = iter(range(1, len(self._blocks) + 1)), self._chunk.compute_language_model_loss

        def compute(labels: Tensor, logits: Tensor) -> Tensor:
            depth = next(depths, None)
            if depth is None:  # the main loss comes last, and is left to the schedule's function
                return logits.transpose(0, 1).contiguous()
            masked = observe.without_padded_vocabulary(logits, self._setup.traits.vocab_size)
            losses = cross_entropy(labels, masked)
            if losses.requires_grad:
                self._watch(depth, losses, microbatch, sink)
            return losses

        # The mask is only used shifted, which would take a document's first label to the position before it.
        counts = (microbatch.labels != IGNORED) & (microbatch.position_ids > 0)
        with patch.object(self._chunk, "compute_language_model_loss", compute):
            yield {"labels": microbatch.labels.clamp(min=0), "loss_mask": counts.float()}

    def _watch(self, depth: int, losses: Tensor, microbatch: Microbatch, sink: Sink) -> None:
        block, values = self._blocks[depth - 1], losses.detach()
        tokens = microbatch.labelled_tokens.masked_fill(microbatch.position_ids < depth, -1)
        sink.by_token(Kind.TOKEN_LOSS, block, values[:, :-depth, None], tokens[:, depth:])
        losses.register_hook(partial(self._add, block, values))

    def _add(self, block: str, losses: Tensor, gradient: Tensor) -> None:
        self._sums[block].append((losses.double() * gradient).sum())

    def take(self, loss_scale: float) -> dict[str, Tensor]:
        """This rank's share of each block's loss in the step, divided as the gradients are afterwards."""
        divisor = self._setup.batch.num_labels if self._is_per_token else self._setup.layout.dp
        zero = torch.zeros((), dtype=torch.float64, device=self._setup.device)
        return {
            block: sum(self._sums.pop(block, ()), zero) / (loss_scale * divisor) for block in self._blocks
        }
