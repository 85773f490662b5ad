"""Faults that a second try, a small rate or a short input could hide."""

import os
from pathlib import Path

import torch


def lose_decay(_model):
    step = torch.optim.AdamW.step

    def step_without_decay(optimizer, *arguments, **options):
        for group in optimizer.param_groups:
            group["weight_decay"] = 0.0
        return step(optimizer, *arguments, **options)

    torch.optim.AdamW.step = step_without_decay


def never_clip(_model):
    from deepspeed.runtime import engine

    clip = engine.clip_grad_norm_
    engine.clip_grad_norm_ = lambda **arguments: clip(**arguments | {"max_norm": 1e30})


def give_nan_once(model):
    """In the first launch only, as a race would."""
    mark = Path(os.environ["NAN_MARK"])
    if not mark.exists():
        mark.touch()
        model.model.norm.register_forward_hook(lambda _module, _inputs, output: output * torch.nan)


def round_positions(model):
    rotary = model.model.rotary_emb.forward
    model.model.rotary_emb.forward = lambda values, position_ids: rotary(
        values, position_ids.to(values.dtype)
    )
