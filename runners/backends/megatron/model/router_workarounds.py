"""Patches that each undo one known fault in how the routers count tokens, for a loss or for their bias.

Those for a loss put a factor on what Megatron computes. They wrap the private methods of megatron-core
0.16.1's `TopKRouter`.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

Apply = Callable[..., Tensor]


def weigh_row_balancing(model: nn.Module) -> None:
    """Take each row's `seq_aux_loss` over its own length, and under a per-token loss weigh it by that."""
    for router in _routers(model):
        router._apply_seq_aux_loss = partial(_by_row, router, router._apply_seq_aux_loss)


def weigh_global_balancing(model: nn.Module) -> None:
    """Take `global_aux_loss` once over all ranks, with shares of the tokens that it has counted."""
    for router in _routers(model):
        router._apply_global_aux_loss = partial(_over_all_ranks, router, router._apply_global_aux_loss)


def weigh_z_loss(model: nn.Module) -> None:
    """Give each token the same weight in the z-loss, on whichever tp rank it lies."""
    for router in _routers(model):
        router.apply_z_loss = partial(_by_token, router, router.apply_z_loss)


def count_loads_in_fp32(model: nn.Module) -> None:
    """Undo `Float16Module`'s cast of the counts that a router's bias is updated from."""
    for router in _routers(model):
        if router.local_tokens_per_expert is not None:
            router.local_tokens_per_expert = router.local_tokens_per_expert.float()


def mask_padding_in_head(model: Any) -> None:
    """Give the blocks of the prediction head the padding mask that the decoder got."""
    if not hasattr(model, "mtp"):
        return
    mask = {}

    def keep(_decoder: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
        mask["padding_mask"] = kwargs.get("padding_mask")

    model.decoder.register_forward_pre_hook(keep, with_kwargs=True)
    for block in model.mtp.modules():
        if isinstance(block, TransformerLayer):
            block.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | mask), with_kwargs=True)


def _routers(model: nn.Module) -> Iterator[Any]:
    return (module for module in model.modules() if isinstance(module, TopKRouter))


def _summed(counts: Tensor, group: Any) -> Tensor:
    total = counts.to(torch.float32, copy=True)
    dist.all_reduce(total, group=group)
    return total


def _by_row(
    router: Any,
    apply: Apply,
    probs: Tensor,
    scores: Tensor,
    chosen: Tensor,
    length: int,
    num_rows: int,
    with_padding_mask: bool,
) -> Tensor:
    lengths = _summed(chosen.view(length, num_rows, -1).sum((0, 2)), router.tp_cp_group) / router.topk
    # Megatron divides each row's loss by the square of the mean length, and by the number of rows.
    factors = (lengths.mean() / lengths.clamp(min=1)).square() * num_rows
    if router.calculate_per_token_loss:
        factors *= lengths / (lengths.mean() if with_padding_mask else length)
    else:
        factors /= lengths.count_nonzero()
    scaled = scores * factors.repeat(length)[:, None]
    return apply(probs, scaled, chosen, length, num_rows, with_padding_mask)


def _over_all_ranks(
    router: Any, apply: Apply, probs: Tensor, scores: Tensor, chosen: Tensor, with_padding_mask: bool
) -> Tensor:
    num_tokens = _summed(chosen.sum(), router.tp_dp_cp_group) / router.topk
    # Megatron divides the mean counts of all microbatches so far by the tokens of this one.
    num_counted = router.global_tokens_per_expert.sum() / router.topk + num_tokens
    factor = num_tokens * (router.ga_steps + 1) / num_counted
    if not router.calculate_per_token_loss:
        factor *= router.tp_dp_cp_group.size() / router.tp_cp_group.size()
    elif not with_padding_mask:
        factor *= router.tp_dp_cp_group.size()
    return apply(probs, scores * factor, chosen, with_padding_mask)


def _by_token(router: Any, apply: Apply, logits: Tensor, padding_mask: Tensor | None = None) -> Tensor:
    factor = router.tp_cp_group.size()
    if not router.calculate_per_token_loss:
        own = (
            logits.new_tensor(len(logits), dtype=torch.long)
            if padding_mask is None
            else (~padding_mask).sum()
        )
        factor *= (own.clamp(min=1) / _summed(own, router.tp_cp_group).clamp(min=1)).item()
    config = copy.copy(router.config)
    config.moe_z_loss_coeff *= factor
    with patch.object(router, "config", config):
        return apply(logits, padding_mask=padding_mask)
