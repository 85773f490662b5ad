"""Runs transformers' flash attention on a CPU: its own unpadding and packing, over kernels in plain torch."""

import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from runners.backends.script.hosting.host import Host
from runners.backends.script.wrapping import around
from runners.base.imports import after_import

# Such as flash_attention_2 and kernels-community/vllm-flash-attn3. Paged attention is for generation.
_FLASH = re.compile(r"flash_attention_\d|[^|]+/[^|]*flash[-_]attn.*")
_NO_WINDOW = (-1, -1)


def stand_in_for_flash_attention(host: Host) -> None:
    @after_import("transformers.modeling_flash_attention_utils")
    def replace_kernels(flash: Any) -> None:
        @around("_lazy_imports", flash)
        def give_stand_ins(original: Callable[..., Any], name: str | None, *rest: Any, **more: Any) -> Any:
            if not _is_flash(name):
                return original(name, *rest, **more)
            host.stand_in("Flash attention's kernel", "attention in plain torch")
            return attend_to_rows, attend_to_documents, None, flash._pad_input, flash._unpad_input

    @after_import("transformers.modeling_utils")
    def allow_without_gpu(modeling: Any) -> None:
        @around("_check_and_adjust_attn_implementation", modeling.PreTrainedModel)
        def accept(original: Callable[..., str], model: Any, *arguments: Any, **options: Any) -> str:
            name = arguments[0] if arguments else options.get("attn_implementation")
            if not (name and _is_flash(name) and model._supports_flash_attn):
                return original(model, *arguments, **options)
            _load(name)
            return str(name)


def _is_flash(name: str | None) -> bool:
    return bool(name and _FLASH.fullmatch(name))


def _load(name: str) -> None:
    """What transformers does once it has found the package, or has downloaded a kernel from the Hub."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_flash_attention_utils import lazy_import_flash_attention
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    for functions in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS):
        if name not in functions:
            functions.register(name, functions["flash_attention_2"])
    lazy_import_flash_attention(name)


def attend_to_rows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
    deterministic: bool = False,
    s_aux: Tensor | None = None,
) -> Tensor:
    """`flash_attn_func`, on [rows, length, heads, width]. Like that kernel, it sums in fp32."""
    dtype = torch.promote_types(q.dtype, torch.float32)
    group = q.shape[2] // k.shape[2]
    keys, values = (tensor.to(dtype).repeat_interleave(group, dim=2).transpose(1, 2) for tensor in (k, v))
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    is_seen = _seen_keys(q.shape[1], k.shape[1], causal, window_size)
    with torch.autocast("cpu", enabled=False):
        scores = q.to(dtype).transpose(1, 2) @ keys.mT * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        scores = scores.masked_fill(~is_seen, torch.finfo(dtype).min)
        if s_aux is not None:  # each head's sink takes a share of the softmax, and has no value
            scores = torch.cat([scores, s_aux.to(dtype).view(-1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
        weights = scores.softmax(dim=-1)[..., : k.shape[1]] * is_seen  # a query that sees no key gives zeros
        if dropout_p:
            weights = torch.nn.functional.dropout(weights, dropout_p)
        return (weights @ values).transpose(1, 2).contiguous().to(q.dtype)


def attend_to_documents(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
    deterministic: bool = False,
    s_aux: Tensor | None = None,
) -> Tensor:
    """`flash_attn_varlen_func`, on [tokens, heads, width]. transformers inspects its signature."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, deterministic, s_aux
    output = q.new_zeros(*q.shape[:-1], v.shape[-1])
    for query_span, key_span in zip(_spans(cu_seqlens_q), _spans(cu_seqlens_k), strict=True):
        attended = attend_to_rows(q[None, query_span], k[None, key_span], v[None, key_span], *options)
        output[query_span] = attended[0]
    return output


def _spans(boundaries: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(boundaries.tolist())]


def _seen_keys(num_queries: int, num_keys: int, is_causal: bool, window: tuple[int, int]) -> Tensor:
    """[queries, keys]. The last query lines up with the last key, and -1 leaves a side of the window open."""
    ahead = torch.arange(num_keys) - torch.arange(num_keys - num_queries, num_keys)[:, None]
    left, right = (size if size >= 0 else num_queries + num_keys for size in window)
    return (ahead >= -left) & (ahead <= (0 if is_causal else right))
