"""Recomputing an MLP makes its second bias an output of the checkpoint, so the backward pass calls itself."""

from ranks import run_ranks  # isort: skip

import torch
from megatron_small import build_chunks


def bias_is_still_a_leaf(modules):
    (chunk,) = build_chunks(recompute_granularity="selective", recompute_modules=modules)
    tokens = torch.arange(8)[None]
    chunk(tokens, tokens, None)  # a backward pass would recurse until the memory is gone
    return chunk.decoder.layers[0].mlp.linear_fc2.bias.is_leaf


mlp, attention = (run_ranks(bias_is_still_a_leaf, 1, [name]) for name in ("mlp", "core_attn"))
print(f"the bias is still a leaf: right: True  mlp: {mlp}  attention: {attention}")
