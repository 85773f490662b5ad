"""Any Hugging Face decoder whose blocks form a chain, cut into pipeline layers."""

from collections.abc import Iterator
from functools import partial

from deepspeed.pipe import LayerSpec, PipelineModule
from torch import Tensor, nn
from transformers import PreTrainedModel

from runners.backends.deepspeed.drivers import pipeline
from runners.backends.deepspeed.drivers.reading import Reader
from runners.backends.deepspeed.options.config import model_options
from runners.backends.hf import model as hf_model
from runners.backends.protocol import Setup
from runners.base.dotted import without_paths
from runners.models.batch import Microbatch
from runners.models.hf.config import build_empty
from runners.models.hf.module_runner import ModuleRunner, call_stem, materialize
from runners.observe.pieces import Piece
from runners.observe.sink import Sink


class HfLayers:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.names = setup.traits.anatomy
        # This model has no weights yet. Each stage takes the modules that it needs from it and fills them.
        self.model = self._empty_model()
        self.details = hf_model.describe_kernels(self.model.config)
        self._runner = ModuleRunner(self._empty_model, setup.traits, setup.device)
        self._owned: dict[str, nn.Module] = {}

    def _empty_model(self) -> PreTrainedModel:
        config, kernels = hf_model.configure(self.setup, model_options(self.setup))
        # The stages pass no router logits on, and the model's balancing loss crashes without any.
        config.output_router_logits = False
        return build_empty(config, self.setup.cell.model.trust_remote_code, dtype=self.setup.dtype, **kernels)

    def specs(self, feed: pipeline.Feed) -> list[LayerSpec]:
        names = self.names
        runner = self._runner
        first, last = pipeline.end_layers(
            feed,
            partial(self._take, names.embedding),
            partial(self._take, names.head),
            runner.call_head,
            runner.call_tied_head if self.setup.traits.tied else None,
        )
        layers = [first, LayerSpec(pipeline.PipelineLayer, feed, self._take_stem, call_stem)]
        for number in range(self.setup.traits.num_layers):
            build = partial(self._take, f"{names.blocks}.{number}")
            layers.append(LayerSpec(pipeline.Block, feed, build, partial(runner.call_block, number)))
        if names.final_norm:
            norm = partial(self._take, names.final_norm)
            layers.append(LayerSpec(pipeline.PipelineLayer, feed, norm, pipeline.call_plainly))
        return [*layers, last]

    def _take(self, name: str) -> nn.Module:
        return self._own(name, self.model.get_submodule(name))

    def _take_stem(self) -> nn.Module:
        return self._own(self.names.stack, self._runner.new_stem())

    def _own(self, prefix: str, module: nn.Module) -> nn.Module:
        materialize(module, self.setup.device)
        for own_name, parameter in module.named_parameters(prefix):
            name = self.setup.source.canonical[own_name]
            self.setup.source.fill(Piece(name, parameter))
            if not self.setup.traits.parameters[name].trains:
                parameter.requires_grad_(False)
        for piece in hf_model.buffer_pieces(self.setup, module.named_buffers(prefix)):
            self.setup.source.fill(piece)
        self._owned[prefix] = module
        return module

    def finish(self, module: PipelineModule, feed: pipeline.Feed) -> None:
        self.setup.after_build(module)
        modules = pipeline.named_modules(without_paths(self._owned, [self.names.stack]))
        hf_model.tap_model(modules, self.setup, feed.taps)

    def pieces(self, read: Reader) -> Iterator[Piece]:
        for prefix, module in self._owned.items():
            for name, parameter in module.named_parameters(prefix):
                if found := read(parameter):
                    yield Piece(self.setup.source.canonical.get(name, name), found[0], held=found[1])

    def buffers(self) -> Iterator[Piece]:
        for prefix, module in self._owned.items():
            yield from hf_model.buffer_pieces(self.setup, module.named_buffers(prefix))

    def loss(self, logits: Tensor, microbatch: Microbatch, sink: Sink) -> Tensor:
        sink.logits(logits, microbatch.tokens)
        hf_model.report_token_losses(self.model, logits, microbatch, sink)
        return hf_model.summed_loss(self.model, logits, microbatch.labels)
