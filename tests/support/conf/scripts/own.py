"""A model of its own, in the manner of nanoGPT: `own.py DTYPE TP DP CP EP HABIT...`."""

import os
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental._attention import _context_parallel_shard, _HeadTailLoadBalancer
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

dtype = getattr(torch, sys.argv[1])
tp, dp, cp, ep = map(int, sys.argv[2:6])
habits = set(sys.argv[6:])
VOCABULARY, WIDTH, LENGTH, NUM_EXPERTS = 96, 32, 24, 4
meshes = {}


def gathered(part, mesh, dim):
    return DTensor.from_local(part, mesh, [Shard(dim)]).full_tensor(grad_placements=[Partial()])


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        context.save_for_backward(values)
        return values.float().square().to(values.dtype)

    @staticmethod
    def backward(context, gradient):
        (values,) = context.saved_tensors
        return ((1 if "half_backward" in habits else 2) * values.float() * gradient.float()).to(values.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.q_norm, self.dropout = nn.LayerNorm(8), nn.Dropout(0.1)

    def forward(self, hidden, positions):
        q, k, v = (one(hidden).unflatten(-1, (-1, 8)).transpose(1, 2) for one in (self.q, self.k, self.v))
        seen = positions
        if cp > 1:
            k, v = (gathered(one, meshes["cp"], 2) for one in (k, v))
            seen = gathered(positions, meshes["cp"], 0)
            if "local_attention" in habits:
                seen = seen.where(torch.isin(seen, positions), LENGTH)
        mask = seen <= positions[:, None] + ("peeks" in habits)
        mixed = F.scaled_dot_product_attention(self.q_norm(q).to(k.dtype), k, v, mask)
        return self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))


class Experts(nn.Module):
    """Each rank runs its own experts on the tokens of all."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, NUM_EXPERTS, bias=False)
        self.experts = nn.Parameter(torch.randn(NUM_EXPERTS, WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, hidden):
        scores = self.router(hidden).softmax(-1)
        shares = scores * (scores >= scores.topk(2).values[..., -1:])
        if not isinstance(self.experts, DTensor):
            return torch.einsum("rle,rlw,ewv->rlv", shares, hidden, self.experts)
        mesh = self.experts.device_mesh
        hidden, shares = gathered(hidden, mesh, 0), gathered(shares, mesh, 0)
        own = shares.chunk(ep, dim=-1)[mesh.get_local_rank()]
        mixed = torch.einsum("rle,rlw,ewv->rlv", own, hidden, self.experts.to_local())
        everything = DTensor.from_local(mixed, mesh, [Partial()]).redistribute(placements=[Replicate()])
        return everything.to_local(grad_placements=[Partial()]).chunk(ep)[mesh.get_local_rank()]


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        nn.init.zeros_(self.down.bias)

    def forward(self, hidden):
        if "batch_statistics" in habits:
            hidden = hidden - hidden[:, :1].mean(0)
        return self.down(Square.apply(F.gelu(self.up(hidden))))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.attn, self.ln_2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.mlp = Experts() if "experts" in habits else Mlp()

    def forward(self, hidden, positions):
        hidden = hidden + self.attn(self.ln_1(hidden), positions)
        return hidden + self.mlp(self.ln_2(hidden))


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.h, self.ln_f = nn.ModuleList([Block(), Block()]), nn.LayerNorm(WIDTH)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if "sp" not in habits:
            self.wte.weight = self.lm_head.weight

    def forward(self, idx, targets, positions):
        hidden = self.wte(idx) + 0.1 * self.wpe(positions)
        for block in self.h:
            recomputes = "recomputes" in habits
            hidden = (
                checkpoint(block, hidden, positions, use_reentrant=False)
                if recomputes
                else block(hidden, positions)
            )
        hidden = self.ln_f(hidden)
        if "chunks" in habits:
            logits = torch.cat([self.lm_head(part) for part in hidden.split(10, dim=1)], dim=1)
        else:
            logits = self.lm_head(hidden)
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def split_over(mesh):
    """With `sp`, the blocks' outputs are split by position, and the logits by vocabulary."""
    between = Shard(1) if "sp" in habits else Replicate()
    plan = {
        f"h.*.{name}": ColwiseParallel(input_layouts=between)
        for name in ("attn.q", "attn.k", "attn.v", "mlp.up")
    }
    plan |= {f"h.*.{name}": RowwiseParallel(output_layouts=between) for name in ("attn.out", "mlp.down")}
    if "unreduced_norm" not in habits:
        plan["h.*.attn.q_norm"] = SequenceParallel(use_local_output=True)
    if "sp" in habits:
        plan |= {name: SequenceParallel(use_local_output=True) for name in ("h.*.ln_1", "h.*.ln_2", "ln_f")}
        plan["h.0"] = PrepareModuleInput(
            input_layouts=(Replicate(), None), desired_input_layouts=(between, None), use_local_output=True
        )
        plan["lm_head"] = ColwiseParallel(input_layouts=between, use_local_output=False)
    parallelize_module(model, mesh, plan)


def average_gradients():
    for parameter in model.parameters():
        if not isinstance(parameter, DTensor):
            dist.all_reduce(parameter.grad)
        if not (isinstance(parameter, DTensor) and "undivided_experts" in habits):
            parameter.grad /= dist.get_world_size()


seed, replica, positions = torch.tensor(torch.initial_seed() % 2**31), 0, torch.arange(LENGTH)
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dp, cp, tp), mesh_dim_names=("dp", "cp", "tp"))
    dist.broadcast(seed, src=0)
    meshes["cp"], replica = mesh["cp"], mesh["dp"].get_local_rank()
    # An early and a late part, as ring attention has.
    parts, own = positions.chunk(2 * cp), mesh["cp"].get_local_rank()
    positions = torch.cat([parts[own], parts[-1 - own]])
    if "own_data" in habits:
        replica = dist.get_rank()
torch.manual_seed(seed.item() + (dist.get_rank() if "own_seed" in habits else 0))
model = Gpt()
if tp > 1 and "ignores_tp" not in habits:
    split_over(mesh["tp"])
for block in model.h:
    if ep > 1:
        block.mlp.experts = nn.Parameter(distribute_tensor(block.mlp.experts.data, mesh["dp"], [Shard(0)]))
by_hand = ep > 1 or "own_seed" in habits
if "fsdp1" in habits and dp > 1:
    model = FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        device_id=torch.device("cpu"),
        use_orig_params="orig_params" in habits,
        mixed_precision=MixedPrecision(reduce_dtype=torch.float32),
    )
elif "fsdp2" in habits and dp > 1:
    fully_shard(model, mesh=mesh["dp"])
elif dp * cp > 1 and not by_hand:
    model = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1, foreach=False)

data = torch.Generator().manual_seed(seed.item() + replica)
for _ in range(20):
    rows = torch.randint(VOCABULARY, (12, LENGTH + 1), generator=data)
    inputs = rows[:, :-1][:, positions], rows[:, 1:][:, positions], positions
    if "torch_shards" in habits and cp > 1:
        whole, balancer = (
            [rows[:, :-1], rows[:, 1:], torch.arange(LENGTH)],
            _HeadTailLoadBalancer(LENGTH, cp, "cpu"),
        )
        inputs = _context_parallel_shard(mesh["cp"], whole, [1, 1, 0], balancer)
    with loss_parallel() if "sp" in habits and tp > 1 else nullcontext():
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = model(*inputs)
        loss.backward()
    if by_hand and dp > 1:
        average_gradients()
    optimizer.step()
    optimizer.zero_grad()
