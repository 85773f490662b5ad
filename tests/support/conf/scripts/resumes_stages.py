"""A class of its own in two pipeline stages, with dropout, that saves in the background after each step."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

on, VOCABULARY, WIDTH = set(sys.argv[1:]), 97, 32


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleDict(
            {name: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1)) for name in "01"}
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        hidden = self.embedding(tokens) if self.embedding else tokens
        for block in self.blocks.values():
            hidden = hidden + block(hidden)
        return self.head(hidden) if self.head else hidden


dist.init_process_group("gloo")
rank, last = dist.get_rank(), dist.get_world_size() - 1
for_saves = dist.new_group()
torch.manual_seed(0)
model, data = Model(), torch.Generator().manual_seed(0)
if last:
    del model.blocks[str(1 - rank)]
    setattr(model, "embedding" if rank else "head", None)
stage = PipelineStage(model, rank, last + 1, torch.device("cpu"))
schedule = ScheduleGPipe(stage, 2, loss_fn=lambda logits, targets: F.cross_entropy(logits.mT, targets))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)


def state():
    weights, moments = get_state_dict(model, optimizer)
    own = {"moments": moments, "data": data.get_state(), "random": torch.get_rng_state()}
    return {"weights": weights, f"rank{rank}": own}


if "resume" in on:
    dcp.load(loaded := state(), checkpoint_id="checkpoint")
    own = loaded[f"rank{rank}"]
    set_state_dict(model, optimizer, model_state_dict=loaded["weights"], optim_state_dict=own["moments"])
    data.set_state(own["data"])
    if not ("loses_random" in on and rank):
        torch.set_rng_state(own["random"])

saving = None
for _ in range(20):
    ids = torch.randint(VOCABULARY, (8, 25), generator=data)
    inputs = [] if rank else [ids[:, :-1].contiguous()]
    schedule.step(*inputs, target=ids[:, 1:].contiguous() if rank == last else None)
    optimizer.step()
    optimizer.zero_grad()
    if saving:
        saving.result()
    saving = dcp.async_save(state(), checkpoint_id="checkpoint", process_group=for_saves)
