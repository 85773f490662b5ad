"""The `hf` backend."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig

from runners.backends.hf import model as hf_model
from runners.backends.hf.adapt import adapt, named_parameters, save_adapter
from runners.backends.hf.blank_picture import run_tower_in_every_pass
from runners.backends.hf.dtensors import local_pieces, reshard
from runners.backends.hf.generate import generate
from runners.backends.hf.options import CACHE_OPTION
from runners.backends.hf.spec import HfSpec
from runners.backends.protocol import Setup
from runners.generation import ADAPTER_FILE, Generation, Request
from runners.jobs.footprint import makes_update
from runners.models.batch import Batch, Microbatch
from runners.models.checkpoint.source import Source, open_source
from runners.models.hf.adapters import merged_parameters, read_adapter
from runners.models.hf.calls import autocast, forward_inputs
from runners.models.training.optimizer import make_optimizer
from runners.observe.pieces import Piece
from runners.observe.sink import Sink
from runners.observe.taps import Taps


class HfEngine:
    """A transformers model under its own parallelism. torch's AdamW updates fp32 master weights."""

    spec = HfSpec

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._build(None)

    def _build(self, folder: Path | None) -> None:
        setup = self.setup
        sharding = {} if setup.cell.model.adapter else self._sharding()
        # An adapter's checkpoint does not hold the base model.
        weights = None if setup.cell.model.adapter else folder
        self.model = hf_model.load_model(setup, setup.options, weights, **sharding)
        if not sharding:
            self.model.to(setup.device)
        self.wrapper = adapt(setup, self.model, folder)
        self.modules = [self.wrapper or self.model]
        setup.after_build(self.model)
        # transformers shards a model while it loads, which would leave out an adapter that comes later.
        shards_late = self.wrapper and setup.layout.zero == 3
        if shards_late:
            for module in [*self.model.get_submodule(setup.traits.anatomy.blocks), self.model]:
                fully_shard(module)
        if sharding or shards_late:
            run_tower_in_every_pass(self.model, setup.traits)
        self.details = hf_model.describe_kernels(self.model.config)
        self.taps = Taps()
        hf_model.tap_model(dict(self.model.named_modules()), setup, self.taps)
        self.runner = self.model
        if setup.layout.dp > 1 and not (sharding or shards_late):
            self.runner = DistributedDataParallel(
                self.model, find_unused_parameters=setup.traits.behaviour.has_idle_parameters
            )
        if setup.trains:
            self.masters = {name: p.detach().to(torch.float32, copy=True) for name, p in self._trained()}
            self.optimizer = make_optimizer(self.masters.values(), setup.cell.recipe)

    def _sharding(self) -> dict[str, Any]:
        layout = self.setup.layout
        shards = HfSpec().shards_everything(layout)
        if layout.tp == 1 and not shards:
            return {}
        # DDP cannot wrap tensor-parallel weights. With `dp_replicate_size`, transformers replicates them
        # through FSDP2 without sharding them further.
        data = "fsdp_size" if shards else "dp_replicate_size"
        sizes = {"tp_size": layout.tp, "ep_size": layout.ep, data: layout.dp}
        # Sizes of 1 are left out, because `DistributedConfig` lacks some of these fields in older releases.
        used = {name: size for name, size in sizes.items() if size > 1}
        return {"distributed_config": DistributedConfig(**used)}

    def _parameters(self) -> list[tuple[str, Tensor]]:
        reshard(self.model)
        return list(named_parameters(self.setup, self.model))

    def _trained(self) -> list[tuple[str, Tensor]]:
        return [(name, parameter) for name, parameter in self._parameters() if parameter.requires_grad]

    def _microbatches(self, batch: Batch) -> list[Microbatch]:
        return self.setup.microbatches(batch, dp_rank=dist.get_rank() // self.setup.layout.tp)

    def forward(self, batch: Batch, sink: Sink) -> None:
        self.runner.eval()
        for microbatch in self._microbatches(batch):
            with self.taps.watching(sink, microbatch.tokens), autocast(self.setup.cell, self.setup.device):
                sink.logits(self.runner(**forward_inputs(self.model, microbatch)).logits, microbatch.tokens)

    def train_step(self, batch: Batch, sink: Sink) -> None:
        self.runner.train()
        setup = self.setup
        layout = setup.layout
        microbatches = self._microbatches(batch)
        total = torch.zeros((), device=setup.device)
        for microbatch in microbatches:
            waits = self.runner is not self.model and microbatch is not microbatches[-1]
            with self.runner.no_sync() if waits else nullcontext():
                with self.taps.watching(sink, microbatch.tokens), autocast(setup.cell, setup.device):
                    output = self.runner(**hf_model.training_inputs(setup, self.model, microbatch))
                loss = hf_model.share_of_loss(setup, self.model, output, microbatch)
                # DDP and FSDP2 average the gradients over dp. Multiplying by dp turns that into a sum.
                (loss * (layout.dp * setup.cell.dtype.loss_scale)).backward()
            hf_model.report_token_losses(self.model, output.logits, microbatch, sink)
            total += loss.detach()
        dist.all_reduce(total)
        sink.loss(total / layout.tp)
        self._update(sink)

    @torch.no_grad()
    def _update(self, sink: Sink) -> None:
        parameters = self._trained()
        for name, parameter in parameters:
            if (gradient := parameter.grad) is not None:
                # A DTensor gradient may still be a `Partial` sum, which redistributing reduces.
                if isinstance(gradient, DTensor):
                    gradient = gradient.redistribute(placements=parameter.placements)
                self.masters[name].grad = gradient.float() / self.setup.cell.dtype.loss_scale
            parameter.grad = None
        gradients = {name: master.grad for name, master in self.masters.items() if master.grad is not None}
        sink.gradients(self._pieces(gradients))
        if not makes_update(self.setup.cell):
            return
        norm = _total_norm(list(gradients.values()))
        sink.grad_norm(norm)
        for gradient in gradients.values():
            gradient.mul_(min(1.0, self.setup.clip / (norm + 1e-6)))
        self.optimizer.step()
        self.optimizer.zero_grad()
        for name, parameter in parameters:
            parameter.copy_(self.masters[name])

    def _pieces(self, tensors: dict[str, Tensor]) -> Iterator[Piece]:
        for name, tensor in tensors.items():
            yield from local_pieces(name, tensor)

    def weights(self, master: bool = False) -> Iterator[Piece]:
        yield from self._pieces(self.masters if master else dict(self._parameters()))
        if not master:
            yield from hf_model.buffer_pieces(self.setup, self.model.named_buffers())

    def generate(self, request: Request, sink: Sink) -> list[Generation]:
        self.model.eval()
        with autocast(self.setup.cell, self.setup.device):
            return generate(self.model, request, self.setup.options.get(CACHE_OPTION), self.taps, sink)

    def update_weights(self, folder: Path) -> None:
        self._take(open_source(self.setup.cell, folder))

    def update_adapter(self, folder: Path) -> None:
        adapter = read_adapter(self.setup.cell.model, folder / ADAPTER_FILE)
        self._take(open_source(self.setup.cell, self.setup.source.folder, adapter))

    @torch.no_grad()
    def _take(self, source: Source) -> None:
        for piece in self.weights():
            source.fill(piece)

    def merged_weights(self) -> Iterator[Piece]:
        reshard(self.model)
        return self._pieces(merged_parameters(self.wrapper, self.setup.source.canonical))

    def save(self, folder: Path) -> None:
        if self.wrapper:
            save_adapter(self.wrapper, folder)
        else:
            self.model.save_pretrained(folder)

    def load(self, folder: Path) -> None:
        self._build(folder)


def _total_norm(gradients: list[Tensor]) -> float:
    """The L2 norm of all gradients.

    `get_total_norm` cannot mix tensors with different meshes or placements, so it runs once for each group.
    """
    groups = defaultdict(list)
    for gradient in gradients:
        groups[getattr(gradient, "device_mesh", None), getattr(gradient, "placements", None)].append(gradient)
    norms = [torch.nn.utils.get_total_norm(group, foreach=False) for group in groups.values()]
    return sum(float(norm.full_tensor() if isinstance(norm, DTensor) else norm) ** 2 for norm in norms) ** 0.5
