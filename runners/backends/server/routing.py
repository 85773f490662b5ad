"""Reports the experts that a server says it chose, so that the truth can follow them."""

from collections.abc import Sequence

import numpy as np
import torch

from runners.cell import Cell
from runners.errors import UsageError
from runners.generation import Request
from runners.models.rollouts import token_numbers
from runners.observe.sink import Sink


def report_routing(cell: Cell, request: Request, choices: Sequence[np.ndarray | None], sink: Sink) -> None:
    """`choices` has, for each prompt, the experts' numbers as [tokens but the last, layers, choices]."""
    traits = cell.model.traits
    if not traits.routers:
        return
    given = [torch.tensor(experts.astype(np.int64)) for experts in choices if experts is not None]
    if len(given) < len(choices):
        if cell.dtype.num_bytes < 4:
            raise UsageError(
                "the server reported no routing, without which near ties flip in 16 bits. "
                "Start it with --enable-return-routed-experts and its prefix cache, or use fp32"
            )
        return
    numbers = token_numbers(request, torch.arange(max(map(len, given))).expand(len(given), -1))
    for experts, tokens in zip(given, numbers, strict=True):
        if experts.shape[:2] != (int((tokens >= 0).sum()), traits.num_layers):
            raise UsageError(
                f"the server's routing has the shape {tuple(experts.shape)}, which fits no sequence"
            )
        for name, layer in zip(traits.routers, traits.moe_layers, strict=True):
            counts = (experts[:, layer, :, None] == torch.arange(traits.num_experts)).sum(1)
            sink.routing(name, counts, tokens[: len(experts)])
