"""Without Transformer Engine, recomputing the norms raises, because `fp8=False` is taken for true."""

from ranks import run_ranks  # isort: skip

import torch
from megatron_small import build_chunks


def outcome(modules):
    (chunk,) = build_chunks(recompute_granularity="selective", recompute_modules=modules)
    tokens = torch.arange(8)[None]
    try:
        chunk(tokens, tokens, None).sum().backward()
    except NameError as error:
        return repr(error)
    return "runs"


norms, attention = (run_ranks(outcome, 1, [name]) for name in ("layernorm", "core_attn"))
print(f"right: runs  layernorm: {norms}  attention: {attention}")
