"""A model of its own that is clipped under pp or tp: `split_updates.py PP TP DP HABIT...`."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from own_optimizers import HandMuon
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

(pp, tp, dp), on = map(int, sys.argv[1:4]), set(sys.argv[4:])
VOCABULARY, WIDTH, THRESHOLD = 64, 32, 0.05


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.out = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, hidden):
        return hidden + self.out(torch.tanh(0.3 * self.mix(hidden).cumsum(1)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleDict({"0": Block(), "1": Block()})
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        hidden = self.embedding(tokens) if self.embedding else tokens
        for block in self.blocks.values():
            hidden = block(hidden)
        return self.head(hidden) if self.head else hidden


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def clip():
    gradients = [weight.grad for weight in model.parameters()]
    parts = [gradient.to_local() if isinstance(gradient, DTensor) else gradient for gradient in gradients]
    # Under tp, every rank has all of a plain tensor.
    shares = [1 if isinstance(gradient, DTensor) else 1 / tp for gradient in gradients]
    squares = sum(share * part.square().sum() for share, part in zip(shares, parts, strict=True))
    if "local_norm" not in on:
        dist.all_reduce(squares)
    if "by_torch" in on:
        nn.utils.clip_grads_with_norm_(model.parameters(), THRESHOLD, squares.sqrt())
    elif squares.sqrt() > THRESHOLD:
        torch._foreach_mul_(parts, THRESHOLD / squares.sqrt().item())


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (pp, dp, tp), mesh_dim_names=("pp", "dp", "tp"))
seed = torch.tensor(torch.initial_seed() % 2**31)
dist.broadcast(seed, src=0)
torch.manual_seed(seed.item())
model, number = Model(), mesh["pp"].get_local_rank()
if pp > 1:
    del model.blocks[str(1 - number)]
    setattr(model, "embedding" if number else "head", None)
if tp > 1:
    parallelize_module(
        model, mesh["tp"], {"blocks.*.mix": ColwiseParallel(), "blocks.*.out": RowwiseParallel()}
    )
if dp > 1:
    fully_shard(model, mesh=mesh["dp"])
if pp > 1:
    stage = PipelineStage(model, number, pp, torch.device("cpu"), group=mesh.get_group("pp"))
    schedule = ScheduleGPipe(stage, n_microbatches=4, loss_fn=cross_entropy)

matrices = list(model.blocks.parameters())
if "muon" in on:
    first = torch.optim.Muon(matrices, lr=0.02)
elif "alone" in on:
    first = HandMuon(matrices, lr=0.02, way="alone" if tp > 1 else "dtensor")
else:
    first = (torch.optim.RMSprop if "rmsprop" in on else torch.optim.AdamW)(matrices, lr=3e-3)
second = torch.optim.AdamW([weight for weight in model.parameters() if weight not in set(matrices)], lr=3e-3)

torch.manual_seed(seed.item() + mesh["dp"].get_local_rank())
for _ in range(20):
    rows = torch.randint(VOCABULARY, (12, 25))
    tokens, targets = rows[:, :-1].contiguous(), rows[:, 1:]
    if pp > 1:
        schedule.step(*([] if number else [tokens]), target=targets if number else None)
    else:
        cross_entropy(model(tokens), targets).backward()
    clip()
    first.step()
    second.step()
    model.zero_grad()
