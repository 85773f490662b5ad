"""With a sliding window, the attention mask that is passed in is discarded."""

from ranks import run_ranks  # isort: skip

import torch
from megatron_small import build_chunks


@torch.no_grad()
def leak_from_masked_token(window):
    (model,) = build_chunks(window_size=window)
    blocked = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
    blocked[..., 1:, 0] = True  # nothing else may see the first token
    one, other = (
        model(torch.tensor([[first, *range(7)]]), torch.arange(8)[None], blocked) for first in (10, 20)
    )
    return (one - other)[:, 1:].abs().max().item()


windowed, plain = (run_ranks(leak_from_masked_token, 1, window) for window in ((4, 0), None))
print(f"change in the other logits: right: 0.000  window: {windowed:.3f}  no window: {plain:.3f}")
