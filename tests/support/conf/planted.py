"""Faults for the tests to plant, through the doors that users have."""

import os
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from runners.backends.hf.engine import HfEngine
from runners.layout import Layout


def drop_qkv_bias(model):
    for layer in model.decoder.layers:
        layer.self_attention.linear_qkv.bias.data.zero_()


def nudge_mlp(model):
    model.model.layers[2].mlp.register_forward_hook(lambda module, args, output: output * 1.005)


def spoil_one_logit_on_rank_one(model):
    def spoil(module, args, output):
        if dist.get_rank() == 1:
            output[0, 3, 5] += 0.01

    model.lm_head.register_forward_hook(spoil)


def make_nan(model):
    model.model.norm.register_forward_hook(lambda module, args, output: output * torch.nan)


def inflate_gradient(model):
    model.model.layers[3].mlp.up_proj.weight.register_hook(lambda gradient: gradient * 1.05)


def inflate_first_gradient(model):
    next(p for p in model.parameters() if p.ndim == 2).register_hook(lambda gradient: gradient * 1.05)


def overflow_gradient(model):
    next(model.parameters()).register_hook(lambda gradient: gradient * torch.inf)


def leave_little_room(model):
    """Right at any scale, but 8,192 times the gradient overflows fp16 at the usual one."""
    model.model.norm.weight.register_hook(lambda gradient: gradient * 8192 / 8192)


def freeze_norm(model):
    model.model.layers[1].input_layernorm.weight.requires_grad_(False)


def pass_over_best_expert(model):
    """Scores stay right for the experts that are chosen, so only the choice itself is wrong."""

    def reroute(router, args, output):
        logits = output[0]
        scores, chosen = logits.float().softmax(-1).topk(3)
        return logits, scores[:, 1:] / scores[:, 1:].sum(-1, keepdim=True), chosen[:, 1:]

    model.model.layers[3].mlp.gate.register_forward_hook(reroute)


def route_by_first_weights(model):
    """As with a cached copy of the router's weight: right until the first update."""
    gate = model.model.layers[3].mlp.gate
    stale = gate.weight.detach().clone()

    def reroute(router, args, output):
        chosen = (args[0].flatten(0, -2) @ stale.T).topk(2).indices
        return output[0], output[0].gather(-1, chosen).float().softmax(-1).to(output[1].dtype), chosen

    gate.register_forward_hook(reroute)


def is_planted_rank():
    return dist.get_rank() == int(os.environ.get("PLANTED_RANK", 1))


def crash_on_one_rank():
    if is_planted_rank():
        raise ValueError(f"planted crash, with the token {os.environ.get('HF_TOKEN')}")


def kill_one_rank():
    if is_planted_rank():
        child = subprocess.Popen(["sleep", "600"])
        print(f"child {child.pid}", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


def hang_on_one_rank():
    print(f"pid {os.getpid()}", flush=True)
    if is_planted_rank():
        time.sleep(600)


def wait_at_gate():
    gate = Path(os.environ["GATE"])
    gate.with_suffix(".reached").touch()
    while not gate.exists():
        time.sleep(0.05)


def run_out_of_memory():
    torch.empty(1 << 50)


def fill_disk():
    Path("/dev/full").write_text("x")


def exit_quietly():
    os._exit(0)


def never_called():
    pass


class IgnoresLayout(HfEngine):
    def __init__(self, setup):
        super().__init__(replace(setup, layout=Layout()))

    def _microbatches(self, batch):
        return batch.microbatches()


class ClipsHigh(HfEngine):
    def __init__(self, setup):
        super().__init__(replace(setup, clip=1.1 * setup.clip))


class LoadsNothing(HfEngine):
    def load(self, folder):
        pass


class CrashesOnSave(HfEngine):
    def save(self, folder):
        raise OSError("planted failure to save")


class Drifts(HfEngine):
    """One replica moves by a single bit."""

    def train_step(self, batch, sink):
        super().train_step(batch, sink)
        if dist.get_rank() == 1:
            weight = self.model.model.norm.weight.data
            weight[0] = torch.nextafter(weight[0], weight[0] + 1)


def export_without_last_norm(chunks):
    return ((name, weight) for name, weight in chunks[0].named_parameters() if name != "model.norm.weight")


def double_silu():
    """Process-wide: if it reached the reference too, the cell would pass."""
    silu = torch.nn.functional.silu
    torch.nn.functional.silu = lambda values, **_: 2 * silu(values)


class AutocastsToFp16(HfEngine):
    def forward(self, batch, sink):
        with torch.autocast("cpu", torch.float16):
            super().forward(batch, sink)


class ReportsNoGradients(HfEngine):
    def train_step(self, batch, sink):
        sink.gradients = lambda pieces: None
        super().train_step(batch, sink)


class SilentlyClipsHigh(ReportsNoGradients, ClipsHigh):
    pass
