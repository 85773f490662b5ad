"""A plain PyTorch loop with an optimizer class of its own and a clip by hand, under DDP or FSDP2."""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--model")
parser.add_argument("--dtype", default="float32")
parser.add_argument("--zero", type=int, default=0, choices=[0, 3], help="3 is FSDP2")
parser.add_argument("--max-norm", type=float, default=0.5)
args = parser.parse_args()


class Lion(torch.optim.Optimizer):
    """Moves each weight by the sign of a blend of its momentum and its gradient."""

    def __init__(self, params, lr, betas=(0.9, 0.99), weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(weight.grad.lerp(momentum, group["betas"][0]).sign(), alpha=group["lr"])
                momentum.lerp_(weight.grad, 1 - group["betas"][1])


def clip(gradients):
    if args.zero:  # each rank holds only its shards, and the norm is that of all
        gradients = [gradient.to_local() for gradient in gradients]
    squares = sum(gradient.square().sum() for gradient in gradients)
    if args.zero:
        dist.all_reduce(squares)
    factor = (args.max_norm / (squares.sqrt() + 1e-6)).clamp(max=1)
    for gradient in gradients:
        gradient.mul_(factor)


dtype, has_gpu = getattr(torch, args.dtype), torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if has_gpu else "cpu")
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()
vocab_size = model.config.get_text_config().vocab_size
if int(os.environ.get("WORLD_SIZE", 1)) > 1:
    dist.init_process_group("nccl" if has_gpu else "gloo")
    if args.zero:
        for module in [*model.model.layers, model]:
            fully_shard(module, mp_policy=MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32))
    else:
        model = DistributedDataParallel(model)
optimizer = Lion(model.parameters(), lr=3e-4, weight_decay=0.5)
scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

for _ in range(100):
    ids = torch.randint(3, vocab_size, (8, 32)).to(device)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32 and not args.zero):
        loss = model(ids, labels=ids, use_cache=False).loss
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    clip([weight.grad for weight in model.parameters() if weight.grad is not None])
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
