"""The `megatron_deepspeed` backend: Megatron's tensor-parallel layers in DeepSpeed's pipeline."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from deepspeed.pipe import LayerSpec, PipelineModule
from megatron.core import tensor_parallel
from megatron.core.transformer.spec_utils import build_module
from megatron.core.transformer.utils import sharded_state_dict_default
from torch import Tensor, nn

from runners.backends.deepspeed.drivers import pipeline
from runners.backends.deepspeed.drivers.reading import Reader
from runners.backends.deepspeed.engine import DeepSpeedEngine
from runners.backends.deepspeed.options.config import model_options
from runners.backends.deepspeed.spec import MegatronDeepSpeedSpec
from runners.backends.megatron import observe
from runners.backends.megatron.model import config as model_config
from runners.backends.megatron.model.layers import local_block_spec
from runners.backends.megatron.model.parameter_map import ParameterMap, checkpoint_metadata
from runners.backends.megatron.model.rotary import build_rotary
from runners.backends.megatron.options.option_effects import checked_layer_options
from runners.backends.protocol import Setup
from runners.layout import Layout
from runners.models.batch import Microbatch
from runners.observe.pieces import Piece
from runners.observe.sink import Sink

_WORDS = "embedding.word_embeddings"


class MegatronDeepSpeedEngine(DeepSpeedEngine):
    spec = MegatronDeepSpeedSpec

    def _make_driver(self) -> pipeline.Pipeline:
        return pipeline.Pipeline(self.setup, MegatronLayers(self.setup))


class MegatronLayers:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        # DeepSpeed handles pp and dp, so Megatron is told only about tp. Their tp groups agree because both
        # libraries give consecutive ranks to one tp group.
        layout = Layout(tp=setup.layout.tp)
        model_config.start_megatron(setup, layout)
        options = model_config.sort_options(checked_layer_options(setup, model_options(setup)))
        self.config = model_config.transformer_config(setup, layout, options)
        self.arguments = model_config.gpt_model_arguments(setup, layout, options)
        self.details = {"layer_spec": "local", "attention": "DotProductAttention"}
        self._owned: dict[str, nn.Module] = {}
        has_rope = self.arguments["position_embedding_type"] == "rope"
        self._rope = build_rotary(self.config, self.arguments) if has_rope else None

    def specs(self, feed: pipeline.Feed) -> list[LayerSpec]:
        config = self.config
        spec = local_block_spec(config)
        shape = self.arguments["vocab_size"], config.hidden_size
        common = {"config": config, "init_method": config.init_method}
        head = partial(tensor_parallel.ColumnParallelLinear, *shape[::-1], bias=False, **common)
        call_tied_head = None
        if self.setup.traits.tied:
            call_tied_head = partial(_call_tied_head, head(skip_weight_param_allocation=True))
        words = self._builder(_WORDS, tensor_parallel.VocabParallelEmbedding, *shape, **common)
        output = self._builder("output_layer", head)
        first, last = pipeline.end_layers(feed, words, output, _call_head, call_tied_head)
        stem = self._builder("embedding", _Stem, self.setup, self._rope is None)
        layers = [first, LayerSpec(pipeline.PipelineLayer, feed, stem, _call_stem)]
        for i, layer in enumerate(spec.layer_specs):
            block = self._builder(
                f"decoder.layers.{i}", build_module, layer, config=config, layer_number=i + 1
            )
            layers.append(LayerSpec(pipeline.Block, feed, block, self._call_block))
        sizes = {"hidden_size": config.hidden_size, "eps": config.layernorm_epsilon}
        norm = self._builder("decoder.final_layernorm", spec.layer_norm, config=config, **sizes)
        return [*layers, LayerSpec(pipeline.PipelineLayer, feed, norm, pipeline.call_plainly), last]

    def _builder(
        self, name: str, make: Callable[..., nn.Module], *args: Any, **kwargs: Any
    ) -> pipeline.Build:
        """A function that builds a module on the stage that gets it, and keeps it under `name`."""
        setup = self.setup
        return lambda: self._owned.setdefault(name, make(*args, **kwargs).to(setup.device, setup.dtype))

    def _call_block(self, block: nn.Module, hidden: Tensor, microbatch: Microbatch) -> Tensor:
        angles = self._rope(len(hidden)) if self._rope else None
        return block(hidden, attention_mask=observe.blocked_positions(microbatch), rotary_pos_emb=angles)[0]

    def finish(self, module: PipelineModule, feed: pipeline.Feed) -> None:
        self._map_parameters().load_source()
        self.setup.after_build(module)
        self._parameter_map = self._map_parameters()
        self._parameter_map.freeze()
        modules = pipeline.named_modules(self._owned)
        observe.tap_modules(modules, self.setup.traits, feed.taps, self.setup.user_taps(modules))
        for name, parameter in module.named_parameters():
            # Each tp rank applies the QK norms to its own heads only, so their gradients must be summed over
            # tp. Megatron does that in `finalize_model_grads`, which DeepSpeed never calls.
            if "q_layernorm" in name or "k_layernorm" in name:
                parameter.register_hook(
                    lambda grad: tensor_parallel.reduce_from_tensor_model_parallel_region(grad.clone())
                )

    def _map_parameters(self) -> ParameterMap:
        parameter_map = ParameterMap(self.setup.traits, self.setup.source)
        for prefix, module in self._owned.items():
            state = sharded_state_dict_default(module, f"{prefix}.", metadata=checkpoint_metadata())
            parameter_map.add(module, state, prefix)
        return parameter_map

    def pieces(self, read: Reader) -> Iterator[Piece]:
        return self._parameter_map.pieces(read)

    def buffers(self) -> list[Piece]:
        """A model with a buffer in its checkpoint is `unsupported` here."""
        return []

    def loss(self, logits: Tensor, microbatch: Microbatch, sink: Sink) -> Tensor:
        vocab_size = self.setup.traits.vocab_size
        observe.report_logits(logits, microbatch, vocab_size, sink)
        logits = observe.without_padded_vocabulary(logits, vocab_size)
        losses = tensor_parallel.vocab_parallel_cross_entropy(logits, microbatch.labels.clamp(min=0))
        return observe.report_and_sum(losses, microbatch, sink)


class _Stem(nn.Module):
    """Adds the learned position embeddings, if the model has any.

    This is a separate pipeline layer because a tied head shares the whole word embedding layer.
    """

    def __init__(self, setup: Setup, learns_positions: bool) -> None:
        super().__init__()
        shape = setup.traits.max_positions, setup.traits.hidden_size
        self.position_embeddings = nn.Embedding(*shape) if learns_positions else None

    def forward(self, words: Tensor, position_ids: Tensor) -> Tensor:
        embedded = words + self.position_embeddings(position_ids) if self.position_embeddings else words
        return embedded.transpose(0, 1).contiguous()  # Megatron's layers take [sequence, batch, hidden]


def _call_stem(stem: nn.Module, words: Tensor, microbatch: Microbatch) -> Tensor:
    return stem(words, microbatch.position_ids)


def _call_head(head: nn.Module, hidden: Tensor, _microbatch: Microbatch) -> Tensor:
    return head(hidden)[0].transpose(0, 1).contiguous()


def _call_tied_head(head: nn.Module, words: nn.Module, hidden: Tensor, microbatch: Microbatch) -> Tensor:
    return _call_head(partial(head, weight=words.weight), hidden, microbatch)
