"""A model class of our own under tp and FSDP2, with Muon for the blocks' matrices and a z-loss."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from own_model import Decoder, batches
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

parser = argparse.ArgumentParser()
parser.add_argument("--dtype", default="float32")
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--dp", type=int, default=1)
args = parser.parse_args()

has_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
dist.init_process_group("nccl" if has_gpu else "gloo")
mesh = init_device_mesh(device.type, (args.dp, args.tp), mesh_dim_names=("dp", "tp"))
seed = torch.tensor(torch.initial_seed() % 2**31, device=device)
dist.broadcast(seed, src=0)
torch.manual_seed(seed.item())
model = Decoder().to(device)

policy = MixedPrecisionPolicy(param_dtype=getattr(torch, args.dtype), reduce_dtype=torch.float32)
for block in model.blocks.values():
    plan = {name: ColwiseParallel() for name in ("attention.query", "attention.key", "attention.value")}
    plan |= {name: ColwiseParallel() for name in ("mlp.gate", "mlp.up")}
    plan |= {name: RowwiseParallel() for name in ("attention.out", "mlp.down")}
    # Each rank's heads give only a part of this norm's gradient, which its DTensor then sums.
    plan["attention.query_norm"] = SequenceParallel(sequence_dim=1, use_local_output=True)
    parallelize_module(block, mesh["tp"], plan)
    fully_shard(block, mesh=mesh["dp"], mp_policy=policy)
fully_shard(model, mesh=mesh["dp"], mp_policy=policy)

matrices = [parameter for parameter in model.blocks.parameters() if parameter.ndim == 2]
others = [parameter for parameter in model.parameters() if all(parameter is not one for one in matrices)]
optimizers = torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=3e-3, foreach=False)

for tokens, targets in batches(seed.item() + mesh["dp"].get_local_rank(), num_rows=8):
    logits = model(tokens.to(device)).float()
    loss = F.cross_entropy(logits.flatten(0, 1), targets.to(device).flatten())
    (loss + 1e-2 * logits.logsumexp(-1).square().mean()).backward()
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()
