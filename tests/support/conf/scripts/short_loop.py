"""A loop with one microbatch in each step. Each word after the model and the dtype switches one thing on."""

import contextlib
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

folder, dtype, on = sys.argv[1], getattr(torch, sys.argv[2]), set(sys.argv[3:])
ROWS, LENGTH, KEPT = 12, 24, 10
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").train()
if "fsdp" in on:
    dist.init_process_group("gloo")
    for module in [*model.model.layers, model]:
        fully_shard(module, reshard_after_forward=False)
    model.set_reshard_after_backward("stays_gathered" not in on)
weights = list(model.parameters())
if "flips_one" in on:
    model.model.norm.weight.register_hook(torch.neg)
if "nan_backward" in on:
    model.model.norm.weight.register_hook(lambda gradient: gradient * torch.nan if step % 2 else gradient)
clip = 100.0 if "high_clip" in on else 1.0
rate = 2e-5 if "small_rate" in on else 1e-3
if "rmsprop" in on:
    optimizer = torch.optim.RMSprop(
        weights[1:] if "leaves_one_out" in on else weights, rate, maximize="uphill" in on
    )
elif "muon" in on:
    for weight in weights:
        weight.requires_grad_(weight.ndim == 2 and 257 not in weight.shape)
    weights = [weight for weight in weights if weight.requires_grad]
    optimizer = torch.optim.Muon(weights, rate, adjust_lr_fn="match_rms_adamw")
    if "forgets_momentum" in on:
        optimizer.register_step_post_hook(lambda *_: optimizer.state.clear())
elif "slow_group" in on:
    slow = model.model.layers[0].mlp.down_proj
    others = [weight for weight in weights if weight is not slow.weight]
    optimizer = torch.optim.AdamW([{"params": others}, {"params": [slow.weight], "lr": rate / 1000}], rate)
    first = slow.weight.detach().clone()
    if "stale_module" in on:
        slow.forward = lambda values: F.linear(values, slow.weight + (first - slow.weight).detach())
else:
    optimizer = torch.optim.AdamW(weights, rate)
scaler = torch.amp.GradScaler("cpu", enabled=dtype == torch.float16)


def autocast():
    return torch.autocast("cpu", dtype, enabled=dtype != torch.float32)


def compute_loss(ids, step):
    labels = ids.roll(3, 1) if "misaligned" in on else ids
    if "keeps_logits" in on:
        return model(ids, labels=labels[:, -KEPT:], logits_to_keep=KEPT).loss
    if "nan_mask" in on and step % 2:
        return model(ids, torch.full((ROWS, 1, LENGTH, LENGTH), -torch.inf), labels=labels).loss
    if "rolls" in on:
        return F.cross_entropy(model(ids).logits.mT, ids.roll(-1, 1))
    if "z_loss" in on:
        output = model(ids, labels=labels)
        return output.loss + 1e-3 * output.logits.float().logsumexp(-1).square().mean()
    if on.isdisjoint({"smooths", "weighs"}):
        return model(ids, labels=labels).loss
    logits, smoothing = model(ids).logits[:, :-1].float().mT, 0.1 if "smooths" in on else 0.0
    losses = F.cross_entropy(logits, labels[:, 1:], reduction="none", label_smoothing=smoothing)
    return (losses * (torch.randn(ROWS, 1) if "weighs" in on else 1)).mean()


with autocast() if "one_autocast" in on else contextlib.nullcontext():
    for step in range(30):
        if "one_batch" in on:
            torch.manual_seed(0)
        with autocast():
            loss = compute_loss(torch.randint(1, 250, (ROWS, LENGTH)), step)
        if "penalty" in on:
            loss = loss + 0.01 * weights[0].square().sum()
        if "nan_loss" in on and step % 2:
            loss = loss * torch.nan
        if "drops_nan" in on and loss.isnan():
            continue
        scaler.scale(loss * (128 if "static_scale" in on else 1)).backward()
        gradients = [weight.grad for weight in weights]
        if "static_scale" in on:
            torch._foreach_div_(gradients, 128)
        if "clips_by_hand" in on:
            torch._foreach_div_(gradients, torch.nn.utils.get_total_norm(gradients).clamp(min=1))
        if "clamps_by_hand" in on:
            torch._foreach_clamp_max_(gradients, 0.01)
            torch._foreach_clamp_min_(gradients, -0.01)
        if "clips" in on:
            torch.nn.utils.clip_grad_norm_(weights, clip)
        scaler.step(optimizer)
        if "clips_late" in on:
            torch.nn.utils.clip_grad_norm_(weights, clip)
        scaler.update()
        optimizer.zero_grad()
