"""Faulty converters and training loops around the real GPTModel."""

import importlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from megatron.core import parallel_state
from torch import nn

from runners.backends.megatron import observe
from runners.backends.megatron.engine import MegatronEngine
from runners.backends.megatron.model.parameter_map import ParameterMap
from runners.backends.protocol import Setup
from runners.observe.pieces import Piece


def drop_qkv_bias(chunk: nn.Module) -> None:
    for layer in chunk.decoder.layers:
        layer.self_attention.linear_qkv.bias.data.zero_()


def keep_padded_vocabulary() -> None:
    observe.without_padded_vocabulary = lambda logits, vocab_size: logits.float()


def skip_embedding_reduction() -> None:
    finalize: Any = importlib.import_module("megatron.core.distributed.finalize_model_grads")
    finalize._allreduce_word_embedding_grads = lambda *_args, **_kwargs: None


def untag_norms(chunk: nn.Module) -> None:
    for parameter in chunk.parameters():
        parameter.sequence_parallel = False


class StacksQkv(MegatronEngine):
    """It reads the weights back in the same wrong order, so a round trip finds nothing."""

    def __init__(self, setup: Setup) -> None:
        grouped = ParameterMap._row_map

        def stacked(shards: ParameterMap, _module: str, names: list[str], sizes: list[int]) -> Iterator[Any]:
            return grouped(shards, "", names, sizes)

        ParameterMap._row_map = stacked  # type: ignore[method-assign, assignment]
        super().__init__(setup)


class SplitsGateAndUpAsOne(MegatronEngine):
    @torch.no_grad()
    def _load_weights(self) -> None:
        super()._load_weights()
        for layer in self.modules[0].decoder.layers:
            names = (
                f"model.layers.{layer.layer_number - 1}.mlp.{part}_proj.weight" for part in ("gate", "up")
            )
            parts = torch.cat([self.setup.source.read(name) for name in names]).chunk(self.setup.layout.tp)
            layer.mlp.linear_fc1.weight.copy_(parts[parallel_state.get_tensor_model_parallel_rank()])


class _LoadsFromElsewhere(MegatronEngine):
    def _load_weights(self) -> None:
        super()._load_weights()
        for piece in self._map_parameters().pieces(lambda parameter: (parameter, None)):
            self.setup.source.fill(self._mistake(piece))

    def _mistake(self, piece: Piece) -> Piece:
        raise NotImplementedError


class LoadsLocalExperts(_LoadsFromElsewhere):
    def _mistake(self, piece: Piece) -> Piece:
        if ".experts." not in piece.name:
            return piece
        num_local = self.setup.traits.num_experts // self.setup.layout.ep
        return replace(piece, offset=(piece.offset[0] % num_local, *piece.offset[1:]))


class NumbersLayersByRank(_LoadsFromElsewhere):
    """As without interleaving: each rank's layers follow one another."""

    def _mistake(self, piece: Piece) -> Piece:
        if (layer := self.setup.traits.anatomy.layer_of(piece.name)) is None:
            return piece
        mine = [block.layer_number - 1 for chunk in self.modules for block in chunk.decoder.layers]
        wrong = len(mine) * parallel_state.get_pipeline_model_parallel_rank() + mine.index(layer)
        return replace(piece, name=piece.name.replace(f".{layer}.", f".{wrong}.", 1))


class KeepsGradients(MegatronEngine):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if not setup.trains:
            return
        for model in self.models:
            for buffer in model.buffers:
                buffer.reset = lambda: None
