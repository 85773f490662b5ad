"""A model of its own in torch's pipelining: `stages.py PP HABIT...`."""

import copy
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, ScheduleInterleaved1F1B

pp, habits = int(sys.argv[1]), set(sys.argv[2:])
NUM_LAYERS, VOCABULARY, WIDTH = 4, 64, 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        return hidden + self.out(torch.tanh(0.3 * self.mix(self.norm(hidden)).cumsum(1)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleDict({str(number): Block() for number in range(NUM_LAYERS)})
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if "tied" in habits:
            self.embedding.weight = self.head.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens) if self.embedding else tokens
        for block in self.blocks.values():
            hidden = block(hidden)
        return self.head(hidden) if self.head else hidden


def part_of(whole, number):
    part = copy.deepcopy(whole)
    kept = {
        name: block for name, block in part.blocks.items() if int(name) * num_stages // NUM_LAYERS == number
    }
    names = map(str, range(len(kept))) if "renumbers" in habits else kept
    part.blocks = nn.ModuleDict(dict(zip(names, kept.values(), strict=True)))
    part.embedding = part.embedding if number == 0 else None
    part.head = part.head if number == num_stages - 1 else None
    return part


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


dist.init_process_group("gloo")
rank, num_stages = int(os.environ["RANK"]), pp * (2 if "interleaves" in habits and pp > 1 else 1)
seed = torch.tensor(torch.initial_seed() % 2**31)
dist.broadcast(seed, src=0)
torch.manual_seed(seed.item())
whole = Model()
parts = {number: part_of(whole, number) for number in range(rank, num_stages, pp)}
stages = [PipelineStage(part, number, num_stages, torch.device("cpu")) for number, part in parts.items()]
options = {"n_microbatches": 4, "loss_fn": cross_entropy, "scale_grads": "undivided" not in habits}
schedule = (
    ScheduleInterleaved1F1B(stages, **options) if len(stages) > 1 else ScheduleGPipe(stages[0], **options)
)
optimizer = torch.optim.AdamW(nn.ModuleList(parts.values()).parameters(), lr=3e-3, weight_decay=0.1)
for _ in range(20):
    rows = torch.randint(VOCABULARY, (12, 25))
    schedule.step(
        *([rows[:, :-1].contiguous()] if rank == 0 else []), target=rows[:, 1:] if rank == pp - 1 else None
    )
    if "tied" in habits and pp > 1 and "unsummed" not in habits:
        dist.all_reduce((parts[0].embedding if rank == 0 else parts[rank].head).weight.grad)
    optimizer.step()
    optimizer.zero_grad()
