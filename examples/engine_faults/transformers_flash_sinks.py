"""In transformers 5.6.0, flash attention raises for a model with no attention sinks, before any kernel runs.

LLaMA-Factory 0.9.5 allows no later release.
"""

from types import SimpleNamespace
from unittest import mock

import torch
from transformers.integrations import flash_attention


def outcome(sinks):
    layer = SimpleNamespace(config=SimpleNamespace(_attn_implementation="flash_attention_2"), is_causal=True)
    states = torch.zeros(1, 2, 4, 8, dtype=torch.bfloat16)
    try:
        with mock.patch.object(flash_attention, "_flash_attention_forward"):  # the kernel needs a GPU
            flash_attention.flash_attention_forward(layer, states, states, states, None, s_aux=sinks)
    except AttributeError as error:
        return type(error).__name__
    return "runs"


print(f"right: runs  with sinks: {outcome(torch.zeros(2))}  without: {outcome(None)}")
