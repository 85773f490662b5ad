"""Patches that each undo one known fault and nothing else, so that a second fault beside it still shows.

One runs only where a backend file or a fault's `workaround` names it.
"""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial

import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel


def divide_expert_gradients_once(model: PreTrainedModel) -> None:
    """Set the experts' gradient divide factor to the square root of the dp size.

    In fp16, FSDP2's `foreach_reduce` applies the factor twice when the group has one rank, as it can for
    experts under ep. Dividing twice by the square root gives the intended result.
    """
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.set_gradient_divide_factor(model.config.distributed_config.dp_size**0.5)


def sum_qk_norm_gradients_once(model: PreTrainedModel) -> None:
    """Divide a QK-norm's accumulated gradient by the tp size just before each backward pass adds to it.

    transformers then sums the whole gradient over the tp ranks, which restores the accumulated part.
    """
    if (tp := model.tp_size or 1) == 1:
        return

    def share_out(parameter: nn.Parameter, _new: Tensor) -> None:
        if parameter.grad is not None:
            parameter.grad /= tp

    patterns = [name for name, style in model.tp_plan.items() if style == "replicated_with_grad_allreduce"]
    _hook_gradients(model, patterns, share_out)


def sum_unplanned_qk_norm_gradients(model: PreTrainedModel) -> None:
    """Sum the QK-norms' gradients over the tp ranks, each of which applies them to its own heads."""
    if (model.tp_size or 1) == 1:
        return
    group = model._mesh_manager.get_mesh("tp").get_group()  # transformers has no public getter

    def add_up(_parameter: nn.Parameter, new: Tensor) -> Tensor:
        total = new.clone()
        dist.all_reduce(total, group=group)
        return total

    _hook_gradients(model, ["*.self_attn.[qk]_norm"], add_up)


def _hook_gradients(
    model: PreTrainedModel, patterns: list[str], hook: Callable[[nn.Parameter, Tensor], Tensor | None]
) -> None:
    hooked: set[nn.Parameter] = set()

    # The hooks are attached in the forward pass, because FSDP2 swaps other parameters in for it.
    def attach(module: nn.Module, _arguments: object) -> None:
        for parameter in set(module.parameters(recurse=False)) - hooked:
            if parameter.requires_grad:
                parameter.register_hook(partial(hook, parameter))
                hooked.add(parameter)

    for name, module in model.named_modules():
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            module.register_forward_pre_hook(attach)
