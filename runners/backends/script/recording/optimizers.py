"""Reads a running optimizer's settings as recipes."""

from collections.abc import Mapping
from typing import Any

import torch

from runners.recipe import Muon, Recipe

_FUSED_PACKAGES = ("deepspeed.", "transformer_engine.", "apex.")
_FUSED_ADAMS = ("FusedAdam", "DeepSpeedCPUAdam")
# Settings whose other values change the arithmetic.
_USUAL = {"amsgrad": False, "maximize": False, "dampening": 0, "bias_correction": True}


def read_recipe(optimizer: Any, group: Mapping[str, Any], base: Recipe) -> Recipe | None:
    """One parameter group's present settings, if the truth has a rule for them."""
    is_usual = all(group.get(key, usual) == usual for key, usual in _USUAL.items())
    if not is_usual or (group.get("lr") or 0) < 0 or not (own := _rule(optimizer, group)):
        return None
    rates = {"lr": float(group["lr"]), "weight_decay": float(group["weight_decay"])}
    return base.but(**own, **rates, rate_factor=1.0, decay_factor=1.0, decays_vectors=True)


def rounds_its_updates(optimizer: Any) -> bool:
    """These add each update to the weight as it is. Others may carry the remainder, or round at random."""
    return type(optimizer).__module__.startswith(("torch.optim.", "transformers.", "deepspeed."))


def _rule(optimizer: Any, group: Mapping[str, Any]) -> dict[str, Any] | None:
    """A subclass may do anything, so the class must be exact."""
    kind = type(optimizer)
    if kind is torch.optim.SGD:
        return {"optimizer": "sgd", "momentum": float(group["momentum"]), "nesterov": group["nesterov"]}
    if kind is getattr(torch.optim, "Muon", None):
        return _muon(group)
    if kind in (torch.optim.Adam, torch.optim.AdamW):
        return _adam(group, kind is torch.optim.AdamW or group.get("decoupled_weight_decay", False))
    if kind.__module__.startswith(_FUSED_PACKAGES) and kind.__name__ in _FUSED_ADAMS:
        return _adam(group, bool(optimizer.adam_w_mode))
    return None


def _muon(group: Mapping[str, Any]) -> dict[str, Any] | None:
    if group["adjust_lr_fn"] not in (None, "original", "match_rms_adamw"):
        return None
    muon = Muon(
        coefficients=group["ns_coefficients"],
        num_iterations=group["ns_steps"],
        matches_adamw=group["adjust_lr_fn"] == "match_rms_adamw",
    )
    return {"optimizer": "muon", "muon": muon, **{key: group[key] for key in ("momentum", "nesterov", "eps")}}


def _adam(group: Mapping[str, Any], is_decoupled: bool) -> dict[str, Any] | None:
    if not group["eps"]:
        return None
    betas = tuple(map(float, group["betas"]))
    return {"optimizer": "adamw" if is_decoupled else "adam", "betas": betas, "eps": float(group["eps"])}
