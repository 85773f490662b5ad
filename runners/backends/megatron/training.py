"""Megatron's own DDP and optimizer around a rank's model chunks."""

import math
from typing import Any

from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import nn

from runners.backends.megatron import internals
from runners.backends.megatron.model.config import Options
from runners.backends.megatron.reading import OptimizerReader
from runners.backends.megatron.settings.muon import uses_muon
from runners.backends.megatron.settings.recipe import optimizer_settings, read_schedule
from runners.backends.protocol import Setup


class Training:
    def __init__(self, setup: Setup, config: Any, chunks: list[nn.Module], options: Options) -> None:
        self._is_sharded = options.ddp.get("use_distributed_optimizer", setup.layout.zero == 1)
        self._choose_loss_mean(setup, config, chunks, options)
        defaults = {"grad_reduce_in_fp32": True, "use_distributed_optimizer": self._is_sharded}
        ddp_config = DistributedDataParallelConfig(**defaults | options.ddp)
        self.models = [DistributedDataParallel(config, ddp_config, chunk) for chunk in chunks]
        self.optimizer = self._make_optimizer(setup, config, options)
        self.reader = OptimizerReader(self.optimizer)
        self.scheduler = self._make_scheduler(setup, options)
        self._gathers_late = ddp_config.overlap_param_gather
        self._has_gathered = True
        config.finalize_model_grads_func = finalize_model_grads
        config.grad_scale_func = self.optimizer.scale_loss
        if ddp_config.overlap_grad_reduce:
            pauses = [model.no_sync for model in self.models]
            config.no_sync_func = pauses if len(pauses) > 1 else pauses[0]

    def _choose_loss_mean(self, setup: Setup, config: Any, chunks: list[nn.Module], options: Options) -> None:
        # With this option Megatron divides the summed gradients by the number of labels on all ranks.
        # Without it, it averages the microbatches' means.
        name = "calculate_per_token_loss"
        is_per_token = options.transformer.get(name, setup.cell.objective.loss_mean == "tokens")
        # Routers keep a copy of it from when they were built.
        for holder in [config, *(module for chunk in chunks for module in chunk.modules())]:
            if hasattr(holder, name):
                setattr(holder, name, is_per_token)

    def _make_optimizer(self, setup: Setup, config: Any, options: Options) -> Any:
        loss_scale = setup.cell.dtype.loss_scale
        if config.calculate_per_token_loss:
            # The dtype's scale is for a mean loss. A sum is `num_labels` times larger, and needs that much
            # less, rounded to a power of two.
            loss_scale = max(2.0, 2.0 ** round(math.log2(loss_scale / setup.batch.num_labels)))
        settings = {
            **optimizer_settings(setup.cell.recipe),
            "clip_grad": setup.clip,
            "use_distributed_optimizer": self._is_sharded,
            "params_dtype": setup.dtype,
            "bf16": config.bf16,
            "fp16": config.fp16,
            "loss_scale": loss_scale if config.fp16 else None,
        }
        own = OptimizerConfig(**settings | options.optimizer)
        if uses_muon(setup.cell):
            is_shared_out = own.optimizer == "dist_muon"
            return internals.muon_builder()(own, self.models, layer_wise_distributed_optimizer=is_shared_out)
        return get_megatron_optimizer(own, self.models)

    def _make_scheduler(self, setup: Setup, options: Options) -> OptimizerParamScheduler:
        """Even a constant learning rate needs one, to turn off the weight decay of norms and biases."""
        settings = optimizer_settings(setup.cell.recipe) | options.optimizer
        schedule = read_schedule(setup.options)
        return OptimizerParamScheduler(
            self.optimizer,
            **schedule.model_dump() | {"lr_decay_steps": schedule.end},
            max_lr=settings["lr"],
            min_lr=settings["min_lr"] or 0.0,
            start_wd=settings["weight_decay"],
            end_wd=settings["weight_decay"],
            wd_incr_steps=1,
            wd_incr_style="constant",
        )

    def step(self) -> float | None:
        """Returns the gradient norm, which is infinite if Megatron skipped the step."""
        has_stepped, norm, _ = self.optimizer.step()
        self._has_gathered = not self._gathers_late
        if not has_stepped:
            return math.inf
        self.scheduler.step(increment=1)
        return None if norm is None else float(norm)

    def gather_weights(self) -> None:
        """With `overlap_param_gather`, a rank gets the others' updates only in its next forward pass."""
        if not self._has_gathered:
            for model in self.models:
                model.start_param_sync(force_sync=True)
        self._has_gathered = True

    def zero_gradients(self) -> None:
        for model in self.models:
            model.zero_grad_buffer()
        self.optimizer.zero_grad()
