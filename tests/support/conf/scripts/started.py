"""Says how it was started. Each word after the model makes it need torchrun in another way."""

import os
import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

folder, on = sys.argv[1], set(sys.argv[2:])
print("variables:", sorted({"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} & os.environ.keys()))
if "reads_rank" in on:
    print(os.environ["LOCAL_RANK"])
if "RANK" in os.environ:
    dist.init_process_group("gloo")
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(10):
    ids = torch.randint(1, 250, (12, 24))
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if "reduces_loss" in on:
        dist.all_reduce(loss.detach())
