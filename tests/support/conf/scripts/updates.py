"""A loop with any optimizer and any clip. The words after the model and the dtype choose them."""

import os
import sys
from functools import partial

import torch
import torch.distributed as dist
import transformers
from own_optimizers import Cautious, HandMuon, Noisy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

folder, dtype, optimizer_name, clip_name = sys.argv[1], getattr(torch, sys.argv[2]), *sys.argv[3:5]
on, num_ranks = set(sys.argv[5:]), int(os.environ.get("WORLD_SIZE", 1))
RATE, THRESHOLD = 2e-3, 0.25


class Signum(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 0.1)
                if "stands_still" not in on:
                    weight.add_(momentum.sign(), alpha=group["lr"] if "uphill" in on else -group["lr"])


class NeedsModel(Signum):
    def step(self):
        super().step()
        model.train()


model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
if num_ranks > 1:
    dist.init_process_group("gloo")
if "fsdp" in on:
    for module in [*model.model.layers, model]:
        fully_shard(module)
matrices = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
if "fsdp1" in on:
    policy = ModuleWrapPolicy([type(model.model.layers[0])])
    model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))
weights = list(model.parameters())
others = [weight for weight in weights if weight not in set(matrices)]
shards = {weight: weight.detach().to_local() for weight in matrices} if "local_shards" in on else {}
MUONS = {
    "muon": partial(torch.optim.Muon, adjust_lr_fn="match_rms_adamw"),
    **{way: partial(HandMuon, way=way) for way in ("dtensor", "gathers", "alone", "in_turn")},
}
CLASSES = {
    "adamw": torch.optim.AdamW,
    "amsgrad": partial(torch.optim.AdamW, amsgrad=True),
    "sgd": lambda params, lr: torch.optim.SGD(params, 100 * lr, momentum=0.9),
    "adafactor": torch.optim.Adafactor,
    "relative": lambda params, lr: transformers.Adafactor(params),
    "signum": Signum,
    "needs_model": NeedsModel,
    "noisy": Noisy,
    "cautious": Cautious,
}


def make_optimizers():
    if optimizer_name in MUONS:
        return [
            MUONS[optimizer_name](list(shards.values()) or matrices, lr=RATE),
            torch.optim.AdamW(others, RATE),
        ]
    return [CLASSES[optimizer_name](model.parameters(), lr=RATE)]


def clip_by_hand(members):
    gradients = [weight.grad.to_local() if "fsdp" in on else weight.grad for weight in members]
    squares = sum(gradient.square().sum() for gradient in gradients)
    if ("fsdp" in on and "local_norm" not in on) or "counts_twice" in on:
        dist.all_reduce(squares)
    factor = (THRESHOLD / ((squares if "no_root" in on else squares.sqrt()) + 1e-6)).clamp(max=1)
    for weight, gradient in zip(members, gradients, strict=True):
        if "new_tensors" in on:
            weight.grad = gradient * factor
        else:
            gradient.mul_(factor)


CLIPS = {
    "none": lambda: None,
    "norm": lambda: clip_grad_norm_(weights, THRESHOLD),
    "by_fsdp1": lambda: model.clip_grad_norm_(THRESHOLD),
    "by_hand": lambda: clip_by_hand(weights),
    "parts_by_hand": lambda: (clip_by_hand(matrices), clip_by_hand(others)),
    "small_norm": lambda: clip_grad_norm_(weights, 0.01),
    "value": lambda: clip_grad_value_(weights, 0.002),
    "clamp": lambda: [weight.grad.data.clamp_(-0.002, 0.002) for weight in weights],
    "largest": lambda: clip_grad_norm_(weights, 0.002, norm_type="inf"),
    "parts": lambda: (clip_grad_norm_(matrices, THRESHOLD), clip_grad_norm_(others, THRESHOLD / 2)),
    "frozen_copy": lambda: clip_grad_norm_([weight.detach() for weight in weights], THRESHOLD),
    "then_zeroes": lambda: (CLIPS["norm"](), weights[-2].grad.zero_()),
    "then_halves": lambda: (CLIPS["by_hand"](), [weight.grad.div_(2) for weight in weights]),
    "constant_and_norm": lambda: (CLIPS["constant"](), CLIPS["norm"]()),
    "constant": lambda: [weight.grad.mul_(3**-0.5) for weight in weights],
}


def step():
    for weight, shard in shards.items():
        shard.grad = weight.grad.to_local()
    for optimizer in optimizers:
        optimizer.step()


optimizers = make_optimizers()
if "loads" in on:  # the state of some earlier steps, which have left the weights as they were
    first = [weight.detach().clone() for weight in weights]
    generator = torch.Generator().manual_seed(0)
    for _ in range(4):
        for weight in weights:
            weight.grad = 1e-3 * weight.detach().sign() * torch.randn((), generator=generator)
        step()
    for weight, value in zip(weights, first, strict=True):
        weight.detach().copy_(value)
    model.zero_grad()
    saved, optimizers = [optimizer.state_dict() for optimizer in optimizers], make_optimizers()
    for optimizer, state in zip(optimizers, saved, strict=True):
        if "on_first_rank" not in on or not dist.get_rank():
            optimizer.load_state_dict(state)

for _ in range(30):
    ids = torch.randint(3, 250, (8, 24))
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    if num_ranks > 1 and on.isdisjoint({"fsdp", "fsdp1"}):
        for weight in weights:
            dist.all_reduce(weight.grad)
            weight.grad /= 1 if "sums" in on else num_ranks
    if "forgets" in on:
        optimizers = make_optimizers()
    if "idle_clamp" in on:
        for weight in weights:
            weight.grad.clamp_(-1e4, 1e4)
    if "also_clamps" in on:
        CLIPS["clamp"]()
    if "late" not in on:
        CLIPS[clip_name]()
    step()
    if "late" in on:
        CLIPS[clip_name]()
    model.zero_grad()
