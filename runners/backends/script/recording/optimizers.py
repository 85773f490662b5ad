"""Reads a running optimizer's settings as recipes."""

from collections.abc import Mapping
from typing import Any

import torch

from runners.recipe import CannotFollow, Muon, Recipe

_DEEPSPEED_ADAMS = ("FusedAdam", "DeepSpeedCPUAdam")
# Settings whose other values change the arithmetic.
_USUAL = {"amsgrad": False, "maximize": False, "dampening": 0, "bias_correction": True}


def read_recipe(optimizer: Any, group: Mapping[str, Any], base: Recipe) -> Recipe:
    """One parameter group's present settings. A subclass may do anything, so the class must be exact."""
    kind, name = type(optimizer), type(optimizer).__name__
    for key, usual in _USUAL.items():
        if group.get(key, usual) != usual:
            raise CannotFollow(f"the optimizer's {key}={group[key]}")
    if (group.get("lr") or 0) < 0:
        raise CannotFollow(f"the learning rate {float(group['lr']):g}")
    if kind is torch.optim.SGD:
        own = {"optimizer": "sgd", "momentum": float(group["momentum"]), "nesterov": group["nesterov"]}
    elif kind is getattr(torch.optim, "Muon", None):
        own = _muon(group)
    elif kind in (torch.optim.Adam, torch.optim.AdamW):
        own = _adam(group, kind is torch.optim.AdamW or group.get("decoupled_weight_decay", False))
    elif kind.__module__.startswith("deepspeed.") and name in _DEEPSPEED_ADAMS:
        own = _adam(group, bool(optimizer.adam_w_mode))
    else:
        raise CannotFollow(f"the optimizer {name}")
    rates = {"lr": float(group["lr"]), "weight_decay": float(group["weight_decay"])}
    return base.but(**own, **rates, rate_factor=1.0, decay_factor=1.0, decays_vectors=True)


def rounds_its_updates(optimizer: Any) -> bool:
    """These add each update to the weight as it is. Others may carry the remainder, or round at random."""
    return type(optimizer).__module__.startswith(("torch.optim.", "transformers.", "deepspeed."))


def _muon(group: Mapping[str, Any]) -> dict[str, Any]:
    if (scaling := group["adjust_lr_fn"]) not in (None, "original", "match_rms_adamw"):
        raise CannotFollow(f"Muon's adjust_lr_fn={scaling}")
    muon = Muon(
        coefficients=group["ns_coefficients"],
        num_iterations=group["ns_steps"],
        matches_adamw=scaling == "match_rms_adamw",
    )
    return {"optimizer": "muon", "muon": muon, **{key: group[key] for key in ("momentum", "nesterov", "eps")}}


def _adam(group: Mapping[str, Any], is_decoupled: bool) -> dict[str, Any]:
    if not group["eps"]:
        raise CannotFollow("Adam with eps=0")
    betas = tuple(map(float, group["betas"]))
    return {"optimizer": "adamw" if is_decoupled else "adam", "betas": betas, "eps": float(group["eps"])}
