"""Patches that each undo one known fault and nothing else, so that a second fault beside it still shows.

One runs only where a backend file or a fault's `workaround` names it.
"""

import functools
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from megatron.core.fusions import fused_cross_entropy
from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor, nn


def keep_mask_under_window(model: nn.Module) -> None:
    """Block what the attention mask blocks, as well as what the sliding window does.

    With a window, `FusedScaleMaskSoftmax` hands its `mask_func` the window's mask in place of the given one.
    """
    for module in model.modules():
        if isinstance(module, FusedScaleMaskSoftmax):
            _apply_given_mask_too(module)


def _apply_given_mask_too(softmax: Any) -> None:
    apply_mask = softmax.mask_func
    given = None

    def remember(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal given
        given = args[1] if len(args) > 1 else kwargs.get("mask")

    def apply_both(scores: Tensor, mask: Tensor) -> Tensor:
        return apply_mask(scores, mask if given is None or softmax.window_size is None else mask | given)

    softmax.register_forward_pre_hook(remember, with_kwargs=True)
    softmax.mask_func = apply_both


@functools.cache  # a rank calls it for each of its chunks
def unround_fused_loss_gradient() -> None:
    """Add back what the fused cross entropy loses when it rounds its gradient to bf16.

    `calculate_gradients` works in place, so the gradient from before the rounding is left in `softmax`.
    """
    calculate = fused_cross_entropy.calculate_gradients

    def unrounded(softmax: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        rounded = calculate(softmax, *args, **kwargs)
        return rounded + (softmax - softmax.to(torch.bfloat16))

    fused_cross_entropy.calculate_gradients = unrounded


def sum_rotary_key_gradient(model: nn.Module) -> None:
    """Sum the gradient of the latent attention's rotary key over tp, since every rank's heads share that key.

    `MLASelfAttention` gathers the key with a function whose backward pass only splits.
    """

    def share_key(kernel: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        query, key, *rest = args
        own, shared = key.tensor_split([kernel.config.qk_head_dim], -1)
        if shared.requires_grad:
            shared.register_hook(_summed_over_tp)
        return query, torch.cat([own, shared], -1), *rest

    for name, module in model.named_modules():
        if name.endswith("core_attention"):
            module.register_forward_pre_hook(share_key)


def sum_delta_net_norm_gradient(model: nn.Module) -> None:
    """Each tp rank applies this norm to its own heads, but only under sp does Megatron sum its gradient."""
    for name, parameter in model.named_parameters():
        if ".out_norm." in name and not model.config.sequence_parallel:
            parameter.register_hook(_summed_over_tp)


def _summed_over_tp(gradient: Tensor) -> Tensor:
    # Megatron's reduction works in place, and loses its result on a tensor that is not contiguous.
    return reduce_from_tensor_model_parallel_region(gradient.clone(memory_format=torch.contiguous_format))


def reduce_whole_experts_once(model: nn.Module) -> None:
    """Have the gradients of experts that tp does not split summed over all their copies, and only that once.

    Without ep, Megatron sums them over dp alone. Under tp it also takes their second biases for copies of one
    another: it sums those under sp, and its norm counts only the first rank's.
    """
    for name, parameter in model.named_parameters():
        if ".local_experts." in name:
            parameter.allreduce = parameter.sequence_parallel = False
            parameter.tensor_model_parallel = True


def count_all_sinks(model: nn.Module) -> None:
    """Mark the sinks as split under tp, so that the gradient norm counts those of every rank."""
    for name, parameter in model.named_parameters():
        if name.endswith("softmax_offset"):
            parameter.tensor_model_parallel = True


@functools.cache
def save_state_with_bucket_padding() -> None:
    """Keep each bucket's padding in the gathered optimizer state, as the offsets that cut it up assume."""
    gather = DistributedOptimizer.get_parameter_state_dp_zero

    def gather_with_padding(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as sizes:
            for buffer in optimizer.buffers:
                for part in (buffer, *buffer.buckets):
                    sizes.enter_context(patch.object(part, "numel_unpadded", part.grad_data.numel()))
            return gather(optimizer, *args, **kwargs)

    DistributedOptimizer.get_parameter_state_dp_zero = gather_with_padding


def keep_embedding_from_muon(model: nn.Module) -> None:
    """Mark the prediction head's copy of the embedding as one, so that Adam steps it as it does the first."""
    if hasattr(model, "embedding"):
        model.embedding.word_embeddings.weight.is_embedding_or_output_parameter = True


def gather_shared_expert_gate(model: nn.Module) -> None:
    """Run the hooks that wait for a shared expert's gate, which its overlapped path never calls."""
    for module in model.modules():
        if isinstance(module, SharedExpertMLP):
            module.pre_forward_comm = functools.partial(_after_hooks, module, module.pre_forward_comm)


def _after_hooks(module: nn.Module, function: Any, *args: Any, **kwargs: Any) -> Any:
    # torch has no public list of them.
    for hook in module._forward_pre_hooks.values():
        hook(module, args)
    return function(*args, **kwargs)
