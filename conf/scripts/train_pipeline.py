"""A model class of our own in torch's pipelining, with FSDP2 across the replicas of each stage."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from own_model import Decoder, batches
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

parser = argparse.ArgumentParser()
parser.add_argument("--dtype", default="float32")
parser.add_argument("--pp", type=int, default=1)
parser.add_argument("--dp", type=int, default=1)
args = parser.parse_args()

has_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
dist.init_process_group("nccl" if has_gpu else "gloo")
mesh = init_device_mesh(device.type, (args.pp, args.dp), mesh_dim_names=("pp", "dp"))
seed = torch.tensor(torch.initial_seed() % 2**31, device=device)
dist.broadcast(seed, src=0)
torch.manual_seed(seed.item())
model, number = Decoder(num_layers=4).to(device), mesh["pp"].get_local_rank()
is_first, is_last = number == 0, number == args.pp - 1

# A stage keeps its modules under the names that they have in the whole model.
for name in [name for name in model.blocks if int(name) * args.pp // 4 != number]:
    del model.blocks[name]
if not is_first:
    model.embedding = None
if not is_last:
    model.norm = model.head = None
policy = MixedPrecisionPolicy(param_dtype=getattr(torch, args.dtype), reduce_dtype=torch.float32)
for module in [*model.blocks.values(), model]:
    fully_shard(module, mesh=mesh["dp"], mp_policy=policy)


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


stage = PipelineStage(model, number, args.pp, device, group=mesh.get_group("pp"))
schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=cross_entropy)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1)
for tokens, targets in batches(seed.item() + mesh["dp"].get_local_rank(), num_rows=8):
    inputs = [tokens.to(device)] if is_first else []
    schedule.step(*inputs, target=targets.to(device) if is_last else None)
    optimizer.step()
    optimizer.zero_grad()
