"""Recomputes each block, with dropout in its attention. Each word after the model changes one thing."""

import os
import sys

import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

folder, on = sys.argv[1], set(sys.argv[2:])
dropout = 0.0 if "no_dropout" in on else 0.1
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attention_dropout=dropout).train()
if "keeps_all" not in on:
    options = {"use_reentrant": "reentrant" in on, "preserve_rng_state": "other_masks" not in on}
    model.gradient_checkpointing_enable(options)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    for module in [*model.model.layers, model]:
        fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(10):
    ids = torch.randint(1, 250, (8, 24))
    model(ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
