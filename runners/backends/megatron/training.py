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
from torch import Tensor, nn

from runners.backends.megatron.config import Options
from runners.backends.megatron.internals import owned_range
from runners.backends.protocol import Setup
from runners.observe.pieces import flat_mask


class Training:
    def __init__(self, setup: Setup, config: Any, chunks: list[nn.Module], options: Options) -> None:
        self._is_sharded = options.ddp.get("use_distributed_optimizer", setup.layout.zero == 1)
        # With this option Megatron sums the token losses and divides the gradients by the number of labels on
        # all ranks, which gives the same per-token mean as the reference.
        config.calculate_per_token_loss = options.transformer.get("calculate_per_token_loss", True)
        defaults = {"grad_reduce_in_fp32": True, "use_distributed_optimizer": self._is_sharded}
        ddp_config = DistributedDataParallelConfig(**defaults | options.ddp)
        self.models = [DistributedDataParallel(config, ddp_config, chunk) for chunk in chunks]
        self.optimizer = self._make_optimizer(setup, config, options)
        config.finalize_model_grads_func = finalize_model_grads
        config.grad_scale_func = self.optimizer.scale_loss
        if ddp_config.overlap_grad_reduce:
            pauses = [model.no_sync for model in self.models]
            config.no_sync_func = pauses if len(pauses) > 1 else pauses[0]

    def _make_optimizer(self, setup: Setup, config: Any, options: Options) -> Any:
        recipe = setup.cell.recipe
        settings = {
            "lr": recipe.lr,
            "weight_decay": recipe.weight_decay,
            "adam_beta1": recipe.betas[0],
            "adam_beta2": recipe.betas[1],
            "adam_eps": recipe.eps,
            "clip_grad": setup.clip,
            "use_distributed_optimizer": self._is_sharded,
            "params_dtype": setup.dtype,
            "bf16": config.bf16,
            "fp16": config.fp16,
            "loss_scale": _scale_of_summed_loss(setup) if config.fp16 else None,
        } | options.optimizer
        optimizer = get_megatron_optimizer(OptimizerConfig(**settings), self.models)
        lr, decay = settings["lr"], settings["weight_decay"]
        # The optimizer only tags norms and biases with `wd_mult=0`, and `OptimizerParamScheduler` is what
        # applies it. Constructing a constant schedule once is enough to turn their weight decay off.
        OptimizerParamScheduler(
            optimizer,
            init_lr=lr,
            max_lr=lr,
            min_lr=lr,
            lr_warmup_steps=0,
            lr_decay_steps=1,
            lr_decay_style="constant",
            start_wd=decay,
            end_wd=decay,
            wd_incr_steps=1,
            wd_incr_style="constant",
        )
        return optimizer

    def zero_gradients(self) -> None:
        for model in self.models:
            model.zero_grad_buffer()
        self.optimizer.zero_grad()

    def read_gradient(self, parameter: nn.Parameter) -> tuple[Tensor, Tensor | None] | None:
        if not hasattr(parameter, "main_grad"):
            return None
        gradient = parameter.main_grad.float() / self.optimizer.get_loss_scale().item()
        return gradient, self._held(parameter)

    def read_master(self, parameter: nn.Parameter) -> tuple[Tensor, Tensor | None]:
        master, held = getattr(parameter, "main_param", None), self._held(parameter)
        if master is None:  # an fp32 weight is its own master
            return parameter.detach(), held
        if held is None:
            return master.detach(), None
        return master.new_zeros(parameter.shape).masked_scatter(held, master.detach()), held

    def _held(self, parameter: nn.Parameter) -> Tensor | None:
        return flat_mask(parameter, *owned_range(self.optimizer, parameter)) if self._is_sharded else None


def _scale_of_summed_loss(setup: Setup) -> float:
    """The loss scale for Megatron's summed loss, as a power of two.

    The dtype's scale is meant for a mean loss. A sum is `num_labels` times larger, so it needs that much
    less.
    """
    return max(2.0, 2.0 ** round(math.log2(setup.cell.dtype.loss_scale / setup.batch.num_labels)))
