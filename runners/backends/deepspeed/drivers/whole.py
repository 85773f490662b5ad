"""The whole Hugging Face model in DeepSpeed's engine: data parallelism, ZeRO, AutoTP and Ulysses."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from runners.backends.deepspeed.drivers.reading import Reader
from runners.backends.deepspeed.drivers.runtime import Runtime
from runners.backends.deepspeed.internals import gathered_shape
from runners.backends.deepspeed.options.config import model_options
from runners.backends.deepspeed.ulysses import install_ulysses, keeps_kernel
from runners.backends.hf import model as hf_model
from runners.backends.hf.adapt import adapt, named_parameters
from runners.backends.hf.blank_picture import run_tower_in_every_pass
from runners.backends.protocol import Setup
from runners.models.batch import Batch, Microbatch
from runners.models.hf.calls import forward_inputs
from runners.observe.pieces import Piece
from runners.observe.sink import Sink
from runners.observe.taps import Taps


class WholeModel:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        layout = setup.layout
        options = model_options(setup)
        self.model = hf_model.load_model(setup, options, None)
        self.wrapper = adapt(setup, self.model)
        sections: dict[str, Any] = {}
        if setup.cell.autocasts:
            sections["bf16"] = {"enabled": False}
            sections["torch_autocast"] = {"enabled": True, "dtype": setup.cell.dtype.torch_name}
        if layout.tp > 1:
            sections["tensor_parallel"] = {"autotp_size": layout.tp}
        if layout.cp > 1:
            sections["mpu"] = install_ulysses(self.model, layout.cp, keeps_kernel(setup.cell, options))
            sections["sequence_parallel_size"] = layout.cp
        setup.after_build(self.model)
        self.modules = [self.wrapper or self.model]
        self.details = hf_model.describe_kernels(self.model.config)
        microbatch_size = len(self._microbatches(setup.batch)[0].input_ids)
        self.runtime = Runtime(setup, self.model, microbatch_size, self._pieces, **sections)
        if layout.dp > 1:
            run_tower_in_every_pass(self.model, setup.traits)
        self._offsets = self._find_offsets()
        self.taps = Taps()
        hf_model.tap_model(dict(self.model.named_modules()), setup, self.taps)

    def _find_offsets(self) -> dict[str, tuple[int, ...]]:
        """Find where each of this rank's shards starts in the whole parameter.

        AutoTP cuts contiguous shards in rank order. Their sizes can differ, so ranks exchange shapes.
        """
        mine = {name: gathered_shape(p) for name, p in named_parameters(self.setup, self.model)}
        shapes: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(shapes, mine)
        tp_rank = dist.get_rank() % self.setup.layout.tp
        earlier_peers = shapes[dist.get_rank() - tp_rank :][:tp_rank]
        return {
            name: tuple(
                sum(peer[name][dim] for peer in earlier_peers) if shape[dim] != size else 0
                for dim, size in enumerate(self.setup.source.shapes.get(name, shape))
            )
            for name, shape in mine.items()
        }

    def _pieces(self, read: Reader) -> Iterator[Piece]:
        for name, parameter in named_parameters(self.setup, self.model):
            if found := read(parameter):
                yield Piece(name, found[0], self._offsets[name], found[1])

    def buffers(self) -> Iterator[Piece]:
        return hf_model.buffer_pieces(self.setup, self.model.named_buffers())

    def _microbatches(self, batch: Batch) -> list[Microbatch]:
        layout = self.setup.layout
        dp_rank = dist.get_rank() // (layout.tp * layout.cp)
        if layout.cp == 1:
            return self.setup.microbatches(batch, dp_rank)
        rows = batch.packed_microbatches(dp_rank, layout.dp, self.setup.microbatches_for(batch), layout.cp)
        return [row.shard(dist.get_rank() % layout.cp, layout.cp).to(self.setup.device) for row in rows]

    def forward(self, batch: Batch, sink: Sink) -> None:
        self.runtime.engine.eval()
        for microbatch in self._microbatches(batch):
            with self.taps.watching(sink, microbatch.tokens):
                logits = self.runtime.engine(**forward_inputs(self.model, microbatch)).logits
            # With a tied head, AutoTP leaves the logits split by vocabulary.
            first_column = getattr(self.model.get_output_embeddings(), "vocab_start_index", 0)
            sink.logits(logits, microbatch.tokens, first_column)

    def train_step(self, batch: Batch, sink: Sink) -> None:
        self.runtime.step(sink, lambda: self._train(batch, sink))

    def _train(self, batch: Batch, sink: Sink) -> Tensor:
        engine = self.runtime.engine
        layout = self.setup.layout
        engine.train()
        total = torch.zeros((), device=self.setup.device)
        for microbatch in self._microbatches(batch):
            with self.taps.watching(sink, microbatch.tokens):
                output = engine(**hf_model.training_inputs(self.setup, self.model, microbatch))
            loss = hf_model.share_of_loss(self.setup, self.model, output, microbatch)
            hf_model.report_token_losses(self.model, output.logits, microbatch, sink)
            total += loss.detach()
            # The loss is already this microbatch's share of the batch's mean, so undo DeepSpeed's averaging
            # over microbatches and dp. DeepSpeed sums over cp, which needs no correction.
            engine.backward(loss * (self.setup.num_microbatches * layout.dp))
            engine.step()
        dist.all_reduce(total)
        return total / layout.tp
