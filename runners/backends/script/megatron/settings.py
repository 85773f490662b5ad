"""Compares the GPTModel that a script builds with the cell's model."""

from collections.abc import Mapping
from typing import Any

from runners.backends.megatron.checkpoint.config_fields import differences, expected_config
from runners.backends.megatron.families import FAMILIES
from runners.backends.megatron.flags.model import changes_parameters
from runners.backends.megatron.settings.translate import find_gaps
from runners.cell import Cell
from runners.errors import first_few
from runners.recipe import CannotFollow
from runners.traits import Traits

# Each of these trains on a term or on tokens that the hooks do not see.
_UNSEEN = ("mtp_num_layers", "moe_z_loss_coeff", "overlap_moe_expert_parallel_comm")


def other_settings(cell: Cell, config: Any, arguments: Mapping[str, Any]) -> dict[str, str]:
    """What is wrong with each field that makes it compute another function with the same parameters.

    `arguments` are GPTModel's. Raises `CannotFollow` if it has other parameters than the cell's model.
    """
    model, traits = cell.model, cell.model.traits
    if gap := next(find_gaps(traits), None):
        raise CannotFollow(f"a GPTModel as {model.name}, since matrix has no Megatron mapping for {gap}")
    require_seen(config)
    found = differing_fields(traits, config, arguments)
    misfits = [
        f"{name}={own} for {needed}" for name, (own, needed) in found.items() if changes_parameters(name)
    ]
    if misfits:
        raise CannotFollow(
            f"a GPTModel that is not {model.name}: it has {first_few(misfits, 3)}. "
            "Build it from {model}'s config.json, or give model=own"
        )
    # Such a family needs layers of the script's own, which may do what a field would.
    if FAMILIES[traits.model_type].edits:
        return {}
    return {
        name: f"the script's GPTModel has {name}={own}, where {model.name} has {needed}"
        for name, (own, needed) in found.items()
    }


def differing_fields(traits: Traits, config: Any, arguments: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Each with the GPTModel's value, and the one that it needs to be the model of these traits."""
    own, needed = {**vars(config), **arguments}, expected_config(traits)
    activation = getattr(own.pop("activation_func"), "__name__", None)
    if activation in ("silu", "relu"):  # which GELU runs depends on the fusions, so the outputs judge that
        own["activation_func"] = activation
    return {name: (own[name], needed[name]) for name in differences(own, needed)}


def require_seen(config: Any) -> None:
    if name := next((name for name in _UNSEEN if getattr(config, name, None)), None):
        raise CannotFollow(f"Megatron's {name}")
    if config.num_moe_experts and config.moe_router_enable_expert_bias and config.moe_router_bias_update_rate:
        raise CannotFollow("the update of a router's bias in a script; the backend megatron tests it")
    if config.context_parallel_size > 1:
        raise CannotFollow("Megatron's context parallelism in a script; the backend megatron_te tests it")


def balancing_coefficient(cell: Cell, config: Any) -> float:
    """Megatron's routers add the gradient of their balancing loss themselves, past the script's loss."""
    kind, coefficient = config.moe_router_load_balancing_type, config.moe_aux_loss_coeff
    if not (config.num_moe_experts and coefficient) or kind == "none":
        return 0.0
    if kind != "aux_loss":
        raise CannotFollow(f"Megatron's moe_router_load_balancing_type={kind}")
    if config.moe_router_score_function != "softmax" or config.moe_router_group_topk:
        raise CannotFollow("the balancing loss of a router with sigmoids or groups in a script")
    if not cell.backend.balancing_loss:
        raise CannotFollow("Megatron's balancing loss until the backend file has `balancing_loss: per_layer`")
    return float(coefficient)
