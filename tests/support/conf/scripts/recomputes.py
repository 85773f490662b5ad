"""Recomputes each block, with dropout in its attention. Each word after the model changes one thing."""

import functools
import os
import sys

import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

folder, on = sys.argv[1], set(sys.argv[2:])


class Recomputed(torch.autograd.Function):
    """With `shares_state`, it keeps the random state on the block, where the next pass overwrites it."""

    @staticmethod
    def forward(context, owner, block, hidden):
        context.block, context.hidden = block, hidden.detach().requires_grad_()
        context.keeper = owner if "shares_state" in on else context
        context.keeper.random_state = torch.get_rng_state()
        return block(hidden)

    @staticmethod
    def backward(context, gradient):
        with torch.random.fork_rng([]), torch.set_grad_enabled(True):
            torch.set_rng_state(context.keeper.random_state)
            context.block(context.hidden).backward(gradient)
        return None, None, context.hidden.grad


dropout = 0.0 if "no_dropout" in on else 0.1
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attention_dropout=dropout).train()
if "keeps_all" not in on:
    options = {"use_reentrant": "reentrant" in on, "preserve_rng_state": "other_masks" not in on}
    model.gradient_checkpointing_enable(options)
if "own_checkpoint" in on:
    for block in model.model.layers:
        block._gradient_checkpointing_func = functools.partial(Recomputed.apply, block)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    for module in [*model.model.layers, model]:
        fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(10):
    parts = torch.randint(1, 250, (8, 24)).chunk(2 if "own_checkpoint" in on else 1)
    (sum(model(ids, labels=ids, use_cache=False).loss for ids in parts) / len(parts)).backward()
    optimizer.step()
    optimizer.zero_grad()
