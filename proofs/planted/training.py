"""Faults in Megatron's loss, optimizer and schedule."""

from typing import Any

import torch
from megatron.core.optimizer import Float16OptimizerWithFloat16Params
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler


def drop_balancing_gradient() -> None:
    """The loss is still computed and logged."""
    MoEAuxLossAutoScaler.apply = lambda activation, _loss: activation


def step_in_bf16() -> None:
    """After each step, the masters are set from the 16-bit weights."""
    step = Float16OptimizerWithFloat16Params.step_with_ready_grads

    @torch.no_grad()
    def step_and_round(optimizer: Any) -> Any:
        outcome = step(optimizer)
        optimizer.reload_model_params()
        return outcome

    Float16OptimizerWithFloat16Params.step_with_ready_grads = step_and_round


def keep_old_masters() -> None:
    Float16OptimizerWithFloat16Params.reload_model_params = lambda *_args, **_kwargs: None


def forget_schedule() -> None:
    OptimizerParamScheduler.load_state_dict = lambda *_args: None
