"""The `megatron` backend."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import ModelParallelConfig, dist_checkpointing, parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch import Tensor, nn

from runners.backends.hooks.patches import refuse_options_with_build
from runners.backends.megatron import internals, observe
from runners.backends.megatron.checkpoint.load import ConvertedCheckpoint
from runners.backends.megatron.families import FAMILIES
from runners.backends.megatron.generate import generate
from runners.backends.megatron.model import config as model_config
from runners.backends.megatron.model import prediction, routers
from runners.backends.megatron.model.layers import EDITS, local_block_spec, model_class
from runners.backends.megatron.model.parameter_map import ParameterMap, checkpoint_metadata, model_state
from runners.backends.megatron.model.rotary import fit_rotary
from runners.backends.megatron.options.option_effects import checked_options, without_idle_flags
from runners.backends.megatron.settings.idle import LOCAL
from runners.backends.megatron.spec import MegatronSpec
from runners.backends.megatron.training import Training
from runners.backends.options.idle import note_unwitnessed
from runners.backends.protocol import Setup
from runners.base.dotted import without_paths
from runners.generation import Generation, Request
from runners.jobs.footprint import makes_update
from runners.models.batch import IGNORED, Batch, Microbatch
from runners.models.checkpoint.source import open_source
from runners.observe.pieces import Kind, Piece
from runners.observe.sink import Sink
from runners.observe.taps import Taps


def _followed_options(setup: Setup) -> dict[str, Any]:
    """The options, without a prediction head that the truth lacks, so that the forward pass can be judged."""
    options, rate = setup.options, setup.cell.recipe.router_bias_rate
    if "mtp_num_layers" in options and not setup.traits.prediction_layers:
        of_head = [name for name in options if name.startswith("mtp_")]
        note_unwitnessed(setup, filter(options.get, of_head), "the cell ran without a prediction head")
        options = without_paths(options, of_head)
    # A family's table has a rate of 0, where Megatron's own default moves the bias.
    return options | ({"moe_router_bias_update_rate": rate} if rate else {})


class MegatronEngine:
    """GPTModel with the local layer spec, under Megatron's own schedule, DDP and optimizer."""

    spec = MegatronSpec
    _layer_spec = LOCAL

    def __init__(self, setup: Setup) -> None:
        setup = without_idle_flags(setup, self._layer_spec)
        self.setup = setup
        backend = setup.cell.backend
        checkpoint = ConvertedCheckpoint(backend.checkpoint, setup) if backend.checkpoint else None
        saved_options = checkpoint.check_config() if checkpoint else {}
        options = checked_options(setup, _followed_options(setup), self._layer_spec)
        self.options = model_config.sort_options(options if backend.build else saved_options | options)
        model_config.start_megatron(setup, setup.layout)
        internals.count_for_bias_under_padding()
        self.modules = self._build_theirs() if backend.build else self._build_ours()
        self.config = self.modules[0].config
        self.models = [self._in_dtype(chunk.to(setup.device)) for chunk in self.modules]
        if checkpoint:
            checkpoint.load(self.modules)
        elif not backend.build:
            self._load_weights()
        self.taps = Taps()
        for chunk in self.modules:
            setup.after_build(chunk)
            self._tap(chunk)
        self._head_losses = prediction.HeadLosses(setup, self.modules[-1])
        # The map used for loading is not reused, because an `after_build` patch may have replaced parameters.
        self.parameter_map = self._map_parameters()
        self.parameter_map.freeze()
        self.details = self._describe()
        if setup.trains:
            self.training = Training(setup, self.config, self.models, self.options)
            self.models = self.training.models

    def _build_ours(self) -> list[nn.Module]:
        layout = self.setup.layout
        config = model_config.transformer_config(self.setup, layout, self.options)
        arguments = model_config.gpt_model_arguments(self.setup, layout, self.options)
        edits = FAMILIES[self.setup.traits.model_type].edits
        chunks = [
            self._build_chunk(config, stage, edits, arguments)
            for stage in (range(layout.vp) if layout.vp > 1 else [None])
        ]
        for chunk in chunks:
            for name in edits:
                EDITS[name].built(chunk)
            fit_rotary(chunk, arguments, self.setup.traits)
        return chunks

    def _build_chunk(
        self, config: TransformerConfig, stage: int | None, edits: tuple[str, ...], arguments: dict[str, Any]
    ) -> nn.Module:
        spec = self._block_spec(config, stage, edits)
        head = prediction.head_spec(config, spec, self._layer_spec != LOCAL, stage)
        return model_class(edits)(
            config,
            spec,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            vp_stage=stage,
            **({"mtp_block_spec": head} if head else {}),
            **arguments,
        )

    def _tap(self, chunk: nn.Module) -> None:
        traits = self.setup.traits
        modules = prediction.with_head_modules(chunk, observe.globally_named(chunk), traits)
        further = prediction.head_taps(chunk, traits) | self.setup.user_taps(modules)
        observe.tap_modules(modules, traits, self.taps, further)
        if self.setup.cell.objective.routers.counts_best_scores:
            routers.tap_best_scores(modules, traits, self.taps)

    def _block_spec(self, config: TransformerConfig, vp_stage: int | None, edits: tuple[str, ...]) -> Any:
        return local_block_spec(config, vp_stage, edits)

    def _attention_mask(self, microbatch: Microbatch) -> Tensor | None:
        return observe.blocked_positions(microbatch)

    def _build_theirs(self) -> list[nn.Module]:
        for_training = self.options.for_training | {"calculate_per_token_loss"}
        refuse_options_with_build(name for name in self.setup.options if name not in for_training)
        layout = self.setup.layout
        parallel = ModelParallelConfig(
            **model_config.parallel_settings(self.setup, layout), **model_config.send_settings(layout, {})
        )
        chunks = self.setup.build(self.setup.hf_folder, parallel)
        return [chunk.module if isinstance(chunk, Float16Module) else chunk for chunk in chunks]

    def _in_dtype(self, chunk: nn.Module) -> nn.Module:
        wrapped = chunk if self.setup.dtype == torch.float32 else Float16Module(self.config, chunk)
        internals.keep_router_biases_in_fp32(chunk)
        return wrapped

    def _load_weights(self) -> None:
        self._map_parameters().load_source()

    def _map_parameters(self) -> ParameterMap:
        parameter_map = prediction.MapWithHead(self.setup.traits, self.setup.source)
        for chunk in self.modules:
            parameter_map.add(chunk, chunk.sharded_state_dict(metadata=checkpoint_metadata()))
        return parameter_map

    def _describe(self) -> dict[str, str]:
        modules = dict(self.modules[0].named_modules())
        kernel = next((module for name, module in modules.items() if name.endswith("core_attention")), None)
        layer_spec = self.setup.cell.backend.build or self._layer_spec
        return {"layer_spec": layer_spec, "attention": type(kernel).__name__}

    def microbatches(self, batch: Batch, multiple_of: int = 1) -> list[Microbatch]:
        if self.setup.layout.sp:
            multiple_of *= self.setup.layout.tp
        return self.setup.microbatches(batch, parallel_state.get_data_parallel_rank(), multiple_of)

    def _run_schedule(self, batch: Batch, sink: Sink, training: bool) -> list[dict[str, Tensor]]:
        microbatches = self.microbatches(batch)
        for model in self.models:
            model.train(training)
        num_rows, length = microbatches[0].input_ids.shape
        return get_forward_backward_func()(
            forward_step_func=partial(self._forward_step, sink),
            data_iterator=[iter(microbatches) for _ in self.models],
            model=self.models,
            num_microbatches=len(microbatches),
            seq_length=length * self.setup.layout.cp,
            micro_batch_size=num_rows,
            forward_only=not training,
        )

    def _forward_step(
        self, sink: Sink, data: Iterator[Microbatch], model: nn.Module
    ) -> tuple[Tensor, Callable[..., Any]]:
        microbatch = next(data)
        mask = self._attention_mask(microbatch)
        with (
            self.taps.watching(sink, microbatch.tokens),
            routers.without_padding(self.setup, model, microbatch) as for_routers,
            self._head_losses.reading(microbatch, sink) as for_head,
        ):
            output = model(microbatch.input_ids, microbatch.position_ids, mask, **for_routers, **for_head)
        return output, partial(self.loss, microbatch, sink)

    def loss(
        self, microbatch: Microbatch, sink: Sink, logits: Tensor
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return what Megatron's schedule expects: the summed loss, the label count and values to report."""
        vocab_size = self.setup.traits.vocab_size
        observe.report_logits(logits, microbatch, vocab_size, sink)
        logits = observe.without_padded_vocabulary(logits, vocab_size).transpose(0, 1).contiguous()
        losses = self.modules[-1].compute_language_model_loss(microbatch.labels.clamp(min=0), logits)
        total = observe.report_and_sum(losses, microbatch, sink)
        count = (microbatch.labels != IGNORED).sum().int()
        return total, count, {"share": total.detach() / self.setup.loss_divisor(microbatch)}

    def forward(self, batch: Batch, sink: Sink) -> None:
        self._run_schedule(batch, sink, training=False)

    def train_step(self, batch: Batch, sink: Sink) -> None:
        self.training.zero_gradients()
        if losses := self._run_schedule(batch, sink, training=True):
            total = torch.stack([loss["share"] for loss in losses]).sum()
            replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
            dist.all_reduce(total, group=replicas)
            sink.loss(total)
            for block, share in self._head_losses.take(self.training.reader.loss_scale).items():
                dist.all_reduce(share, group=replicas)
                sink.extend(Kind.LOSS, [Piece(block, share[None])])
        sink.gradients(self.parameter_map.pieces(self.training.reader.gradient))
        sink.counts_products = False  # Muon has its own
        if makes_update(self.setup.cell) and (norm := self.training.step()) is not None:
            sink.grad_norm(norm)

    def weights(self, master: bool = False) -> Iterator[Piece]:
        if master:
            return self.parameter_map.pieces(self.training.reader.master)
        if self.setup.trains:
            self.training.gather_weights()
        return self.parameter_map.pieces(lambda weight: (weight.detach(), None), with_buffers=True)

    def generate(self, request: Request, sink: Sink) -> list[Generation]:
        return generate(self.models[0], self.setup, request, self.taps, sink)

    def update_weights(self, folder: Path) -> None:
        self.parameter_map.load_source(open_source(self.setup.cell, folder))

    def _training_state(self, is_loading: bool) -> dict[str, Any]:
        state = model_state(self.modules, checkpoint_metadata())
        optimizer = self.training.optimizer.sharded_state_dict(
            state, is_loading, metadata=checkpoint_metadata()
        )
        return {**state, "optimizer": optimizer}

    def save(self, folder: Path) -> None:
        internals.fork_checkpoint_queue()
        self.training.gather_weights()
        scheduler = self.training.scheduler.state_dict()
        state = self._training_state(is_loading=False) | {"scheduler": scheduler}
        dist_checkpointing.save(state, str(folder))

    def load(self, folder: Path) -> None:
        internals.prepare_for_load(self.training.optimizer)
        state = self._load_model(self._training_state(is_loading=True), folder)
        self.training.optimizer.load_state_dict(state["optimizer"])
        self.training.scheduler.load_state_dict(state["scheduler"])

    def load_weights(self, folder: Path) -> None:
        self.training.gather_weights()
        self._load_model(model_state(self.modules, checkpoint_metadata()), folder)
        self.training.optimizer.reload_model_params()

    def _load_model(self, wanted: dict[str, Any], folder: Path) -> dict[str, Any]:
        state: dict[str, Any] = dist_checkpointing.load(wanted, str(folder))
        for i, chunk in enumerate(self.modules):
            chunk.load_state_dict(state[f"model{i}"])
        return state
