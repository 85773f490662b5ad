"""A script that was written for GPUs alone, with a small model of its own."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from transformers.utils import is_torch_cuda_available

VOCABULARY, WIDTH, LENGTH = 40, 32, 24


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList([nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)])
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        hidden = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device="cuda"))
        for block in self.blocks:
            hidden = hidden + F.gelu(block(hidden))
        return self.head(hidden)


assert torch.cuda.is_available(), "this needs a GPU"
assert not is_torch_cuda_available(), "a library was told of one too"
assert torch.cuda.is_bf16_supported() and torch.cuda.get_device_properties(0).total_memory
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
mesh = init_device_mesh("cuda", (dist.get_world_size(),))
group = dist.new_group(backend="nccl")
dist.barrier(device_ids=[rank])
with torch.device("cuda"):
    model = Model().to(rank).to(f"cuda:{rank}").cuda()
model = nn.parallel.DistributedDataParallel(model, device_ids=[rank], output_device=rank)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
scaler = torch.amp.GradScaler("cuda")
assert scaler.is_enabled()
random = torch.Generator("cuda").manual_seed(rank)
assert isinstance(random, torch.Generator)
while True:
    torch.cuda.reset_peak_memory_stats()
    rows = torch.randint(VOCABULARY, (2, LENGTH + 1), generator=random, device="cuda")
    rows = rows.cpu().pin_memory().to(rank, non_blocking=True)
    with torch.autocast("cuda", dtype=torch.bfloat16):
        log_probabilities = F.log_softmax(model(rows[:, :-1]), dim=-1)
        assert log_probabilities.dtype == torch.float32
        loss = -log_probabilities.gather(-1, rows[:, 1:, None]).mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    dist.all_reduce(loss.detach().clone(), dist.ReduceOp.AVG, group)
    torch.cuda.empty_cache()
    print(torch.cuda.max_memory_allocated(), torch.cuda.memory_stats()["num_ooms"], torch.cuda.mem_get_info())
