"""Every use of a name that megatron-core keeps private, each with its reason. (`cpu.py` has its own.)"""

import multiprocessing
from typing import Any

import torch
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.transformer.moe import moe_utils
from torch import nn


def define_missing_router_gemm() -> None:
    """Without Transformer Engine, the router of 0.16.1 reads a name that it never defined."""
    if not hasattr(moe_utils, "te_general_gemm"):
        moe_utils.te_general_gemm = None


def fork_checkpoint_queue() -> None:
    """0.16.1 spawns an interpreter on each rank to hold one queue, which then imports Megatron again."""
    if getattr(filesystem_async, "_results_queue", False) is None and not hasattr(
        filesystem_async, "get_write_results_queue"
    ):
        filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()


def owned_range(optimizer: Any, parameter: nn.Parameter) -> tuple[int, int]:
    """The flat range of a parameter that the distributed optimizer gave to this rank."""
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        if parameter in getattr(part, "model_param_gbuf_map", ()):
            owned = part._get_model_param_range_map(parameter)["param"]
            return owned.start, owned.end
    return 0, 0


def create_adam_state(optimizer: Any) -> None:
    """With torch's Adam, the distributed optimizer cannot say what to load until that has state.

    A step on zero gradients creates it. The load then replaces the state and the weights.
    """
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        if hasattr(part, "model_param_gbuf_map") and not part.optimizer.state:
            for group in part.optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = torch.zeros_like(parameter)
            part.optimizer.step()
            part.optimizer.zero_grad()
