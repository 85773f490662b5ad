"""Any Hugging Face decoder whose blocks form a chain, cut into pipeline layers."""

from collections.abc import Iterator
from functools import partial

from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from torch import Tensor, nn
from transformers import PreTrainedModel

from runners.backends.deepspeed.drivers.pipeline import Block, Feed, Step, call_plainly
from runners.backends.deepspeed.drivers.reading import Reader
from runners.backends.deepspeed.options.config import model_options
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
from runners.models.hf.config import build_empty
from runners.models.hf.module_runner import ModuleRunner, call_stem, materialize
from runners.observe.pieces import Piece
from runners.observe.sink import Sink


class HfLayers:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.names = setup, setup.traits.anatomy
        # This model has no weights yet. Each stage takes the modules that it needs from it and fills them.
        self.model = self._empty_model()
        self.details = describe_kernels(self.model.config)
        self._runner = ModuleRunner(self._empty_model, setup.traits, setup.device)
        self._owned: dict[str, nn.Module] = {}

    def _empty_model(self) -> PreTrainedModel:
        config, kernels = configure(self.setup, model_options(self.setup))
        # The stages pass no router logits on, and the model's balancing loss crashes without any.
        config.output_router_logits = False
        return build_empty(config, self.setup.cell.model.trust_remote_code, dtype=self.setup.dtype, **kernels)

    def specs(self, feed: Feed) -> list[LayerSpec]:
        names = self.names
        embedding = Step, feed, partial(self._take, names.embedding), call_plainly
        first, last = (
            LayerSpec(*embedding),
            LayerSpec(Step, feed, partial(self._take, names.head), self._runner.call_head),
        )
        if self.setup.traits.tied:
            tie = partial(TiedLayerSpec, "embedding", *embedding, tied_weight_attr=["inner.weight"])
            first, last = tie(), tie(forward_fn=lambda step, flow: step(flow, self._runner.call_tied_head))
        blocks = [
            LayerSpec(
                Block, feed, partial(self._take, f"{names.blocks}.{i}"), partial(self._runner.call_block, i)
            )
            for i in range(self.setup.traits.num_layers)
        ]
        stem = LayerSpec(Step, feed, self._take_stem, call_stem)
        norms = [
            LayerSpec(Step, feed, partial(self._take, name), call_plainly)
            for name in [names.final_norm]
            if name
        ]
        return [first, stem, *blocks, *norms, last]

    def _take(self, name: str) -> nn.Module:
        return self._own(name, self.model.get_submodule(name))

    def _take_stem(self) -> nn.Module:
        return self._own(self.names.stack, self._runner.new_stem())

    def _own(self, prefix: str, module: nn.Module) -> nn.Module:
        materialize(module, self.setup.device)
        for name, parameter in module.named_parameters(prefix):
            self.setup.source.fill(Piece(name := self.setup.source.canonical[name], parameter))
            if not self.setup.traits.parameters[name].trains:
                parameter.requires_grad_(False)
        for piece in buffer_pieces(self.setup, module.named_buffers(prefix)):
            self.setup.source.fill(piece)
        self._owned[prefix] = module
        return module

    def finish(self, module: PipelineModule, feed: Feed) -> None:
        self.setup.after_build(module)
        modules = {
            name: child
            for prefix, owned in self._owned.items()
            if prefix != self.names.stack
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
