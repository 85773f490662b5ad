"""Drives a DeepSpeed PipelineModule, which may hold Hugging Face's layers or Megatron's."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

import torch
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import Tensor, nn

from runners.backends.deepspeed.drivers.reading import Reader
from runners.backends.deepspeed.drivers.runtime import Runtime
from runners.backends.protocol import Setup
from runners.models.batch import Batch, Microbatch
from runners.observe.pieces import Piece
from runners.observe.sink import Sink
from runners.observe.taps import Taps

# What passes between layers: the values, and the number of their microbatch.
Flow = tuple[Tensor, Tensor]
Build = Callable[[], nn.Module]
Call = Callable[[nn.Module, Tensor, Microbatch], Tensor]


class Feed:
    """Lets any stage look up the masks, positions and tokens of the microbatch that reaches it."""

    def __init__(self) -> None:
        self.taps = Taps()
        self.sink = Sink(())
        self.microbatches: list[Microbatch] = []

    def __getitem__(self, number: Tensor) -> Microbatch:
        return self.microbatches[int(number)]

    def watching(self, number: Tensor) -> AbstractContextManager[None]:
        return self.taps.watching(self.sink, self[number].tokens)


class PipelineLayer(nn.Module):
    """A module of the model, called with the microbatch that reaches it."""

    def __init__(self, feed: Feed, build: Build, call: Call) -> None:
        super().__init__()
        self.inner = build()
        self._feed = feed
        self._call = call

    def forward(self, flow: Flow, call: Call | None = None) -> Flow:
        values, number = flow
        with self._feed.watching(number):
            return (call or self._call)(self.inner, values, self._feed[number]), number


class Block(PipelineLayer):
    """A transformer block. It has its own class because `partition_method` balances stages by class name."""


def call_plainly(module: nn.Module, values: Tensor, _microbatch: Microbatch) -> Tensor:
    return module(values)


def end_layers(
    feed: Feed, build_embedding: Build, build_head: Build, call_head: Call, call_tied_head: Call | None
) -> tuple[LayerSpec, LayerSpec]:
    """The embedding and the head. With `call_tied_head`, the head is a tied copy of the embedding."""
    embedding = PipelineLayer, feed, build_embedding, call_plainly
    if not call_tied_head:
        return LayerSpec(*embedding), LayerSpec(PipelineLayer, feed, build_head, call_head)
    tie = partial(TiedLayerSpec, "embedding", *embedding, tied_weight_attr=["inner.weight"])
    return tie(), tie(forward_fn=lambda layer, flow: layer(flow, call_tied_head))


def named_modules(owned: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Every module inside a stage's own, which are given by their names in the whole model."""
    return dict(pair for prefix, module in owned.items() for pair in module.named_modules(prefix=prefix))


class Layers(Protocol):
    """A model, cut into the layers of a pipeline."""

    details: dict[str, str]

    def specs(self, feed: Feed) -> list[LayerSpec]: ...

    def finish(self, module: PipelineModule, feed: Feed) -> None:
        """Load, patch and tap the layers that this stage built."""

    def pieces(self, read: Reader) -> Iterable[Piece]: ...

    def buffers(self) -> Iterable[Piece]: ...

    def loss(self, logits: Tensor, microbatch: Microbatch, sink: Sink) -> Tensor:
        """Report the logits and token losses, and return the sum of the losses."""


class Pipeline:
    def __init__(self, setup: Setup, layers: Layers) -> None:
        self.setup = setup
        self.layers = layers
        layout = setup.layout
        self.feed = Feed()
        self.module = PipelineModule(
            layers.specs(self.feed),
            topology=PipeModelDataParallelTopology(num_pp=layout.pp, num_mp=layout.tp, num_dp=layout.dp),
            loss_fn=self._loss,
            partition_method="type:^Block$",
        )
        layers.finish(self.module, self.feed)
        self.modules = [self.module]
        self.details = layers.details
        self.buffers = layers.buffers
        microbatch_size = len(self._microbatches(setup.batch)[0].input_ids)
        self.runtime = Runtime(setup, self.module, microbatch_size, layers.pieces)

    def _microbatches(self, batch: Batch) -> list[Microbatch]:
        return self.setup.microbatches(batch, self.module.mpu().get_data_parallel_rank())

    def _data(self, batch: Batch, sink: Sink) -> Iterator[Any]:
        self.feed.sink = sink
        self.feed.microbatches = self._microbatches(batch)
        self.runtime.engine.reset_activation_shape()  # the stages keep that of the batch before
        numbers = torch.arange(len(self.feed.microbatches))[:, None]
        return (((self.feed[number].input_ids, number), number) for number in numbers)

    def _loss(self, flow: Flow, number: Tensor) -> Tensor:
        setup = self.setup
        microbatch = self.feed[number]
        total = self.layers.loss(flow[0], microbatch, self.feed.sink)
        # DeepSpeed averages the loss over microbatches and dp ranks, which this factor undoes.
        return total * (setup.num_microbatches * setup.layout.dp / setup.loss_divisor(microbatch))

    def forward(self, batch: Batch, sink: Sink) -> None:
        self.runtime.engine.eval_batch(
            self._data(batch, sink), num_micro_batches=self.setup.microbatches_for(batch)
        )

    def train_step(self, batch: Batch, sink: Sink) -> None:
        self.runtime.step(sink, lambda: self.runtime.engine.train_batch(self._data(batch, sink)))
