"""FlexAttention and its block masks in plain torch, which has a backward pass on a CPU, and fp64."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import BlockMask


def dense_mask(mask: BlockMask, num_rows: int | None = None, num_heads: int | None = None) -> Tensor:
    """[rows, heads, queries, keys]: true where a query sees a key."""
    shape = (num_rows or mask.shape[0], num_heads or mask.shape[1], *mask.shape[2:])
    return mask.mask_mod(*_indices(shape, mask.kv_indices.device)).expand(shape)


def causal_block_mask(length: int, device: torch.device) -> BlockMask:
    one_block = torch.ones(1, 1, 1, dtype=torch.int32, device=device)
    return BlockMask.from_kv_blocks(
        one_block,
        torch.zeros_like(one_block)[..., None],
        BLOCK_SIZE=length,
        mask_mod=lambda _row, _head, query, key: query >= key,
        seq_lengths=(length, length),
    )


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    return_aux: "torch_flex.AuxRequest | None" = None,  # torch 2.8 has no such class
    **_kernel_options: Any,
) -> Any:
    """The tensors are [rows, heads, length, width]."""
    visible = None if block_mask is None else dense_mask(block_mask, *query.shape[:2])
    if not (score_mod or (return_aux and return_aux.lse)):
        mixed = F.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=enable_gqa)
        return mixed if return_aux is None else (mixed, torch_flex.AuxOutput())
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    scores = query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5)
    if score_mod:
        scores = score_mod(scores, *_indices(scores.shape, scores.device))
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    mixed = scores.softmax(-1).to(value.dtype) @ value
    return mixed if return_aux is None else (mixed, torch_flex.AuxOutput(lse=scores.logsumexp(-1)))


def _indices(shape: tuple[int, ...], device: torch.device) -> list[Tensor]:
    """One for each dimension. They broadcast to `shape`."""
    return [
        torch.arange(size, device=device).view(-1, *(1,) * (len(shape) - 1 - dimension))
        for dimension, size in enumerate(shape)
    ]
