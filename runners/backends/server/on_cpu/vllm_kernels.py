"""Plain torch for vLLM's CPU kernels. Like those, each computes in fp32 and writes into its output."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runners.backends.server.on_cpu.witness import stand_in


def store_in_cache(
    keys: Tensor, values: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_: Any, **__: Any
) -> None:
    """A cache is [blocks, heads, slots of a block, width]. Padding has a slot below 0."""
    stand_in("cpu_attn_reshape_and_cache")
    _require_plain(key_cache.dtype == keys.dtype, "a quantised cache")
    (tokens,) = (slots[: len(keys)] >= 0).nonzero(as_tuple=True)
    blocks, offsets = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    for cache, new in (key_cache, keys), (value_cache, values):
        cache[blocks, :, offsets] = new[tokens]


def attend(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    sliding_window: int,
    softcap: float,
    s_aux: Tensor | None,
    **_: Any,
) -> None:
    """`query` and `output` are [tokens, heads, width], with one request after the other."""
    stand_in("cpu_attention_with_kv_cache")
    _require_plain(causal and alibi_slopes is None, "ALiBi or attention to later tokens")
    num_heads, block_size = query.shape[1], key_cache.shape[2]
    spans = itertools.pairwise(query_start_loc.tolist())
    for (start, stop), length, blocks in zip(spans, seq_lens.tolist(), block_table, strict=False):
        positions = torch.arange(length)
        places = blocks[positions // block_size].long(), slice(None), positions % block_size
        keys, values = (
            cache[places].float().repeat_interleave(num_heads // cache.shape[1], 1)
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhw,khw->hqk", query[start:stop].float(), keys) * scale
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        distances = positions[length - (stop - start) :, None] - positions
        is_seen = (distances >= 0) & (distances < (sliding_window if sliding_window > 0 else length))
        scores = scores.masked_fill(~is_seen, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if s_aux is not None:  # a sink takes its share of the attention, and has no value
            total = total.logaddexp(s_aux.float().view(-1, 1, 1))
        output[start:stop] = torch.einsum("hqk,khw->qhw", (scores - total).exp(), values)


def _gated(activation: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda both: activation(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1]


def _clamped_swiglu(both: Tensor) -> Tensor:
    """gpt-oss's, whose gate and up alternate."""
    gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


_ACTIVATIONS = {
    "silu": _gated(F.silu),
    "gelu": _gated(F.gelu),
    "gelu_tanh": _gated(lambda gate: F.gelu(gate, approximate="tanh")),
    "swigluoai": _clamped_swiglu,
    "relu2_no_mul": lambda up: up.relu().square(),
}


def run_experts(
    output: Tensor,
    hidden: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    experts: Tensor,
    activation: str,
    _isa: str,
    is_weighted: bool = False,
) -> None:
    """`weights` and `experts` are [tokens, choices]. A matrix is [experts, outputs, inputs]."""
    stand_in("cpu_fused_moe")

    def linear(inputs: Tensor, matrices: Tensor, biases: Tensor | None, expert: int) -> Tensor:
        return F.linear(inputs, matrices[expert].float(), None if biases is None else biases[expert].float())

    total = torch.zeros(output.shape)
    for expert in experts[experts >= 0].unique().tolist():
        tokens, choices = (experts == expert).nonzero(as_tuple=True)
        inner = _ACTIVATIONS[activation](linear(hidden[tokens].float(), gate_up, gate_up_bias, expert))
        result = linear(inner.to(hidden.dtype).float(), down, down_bias, expert)
        total.index_add_(0, tokens, result if is_weighted else result * weights[tokens, choices, None])
    output.copy_(total)


def _require_plain(is_plain: bool, what: str) -> None:
    if not is_plain:
        raise NotImplementedError(f"matrix's stand-in for vLLM's CPU attention cannot take {what}. Use a GPU")
