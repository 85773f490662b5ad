"""Reads the losses that Megatron's options declare, and the rate of a router's bias."""

from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt

from runners.backends.megatron.settings.translate import find_gaps, model_settings, transformer_settings
from runners.backends.rules.file_options import read_options
from runners.backends.rules.idle import is_off, matches
from runners.base.records import Record
from runners.base.schema import as_list
from runners.cell import Cell
from runners.recipe import CannotFollow, Objective, RouterLosses

_USUAL_BIAS_RATE = 1e-3


class _Losses(Record):
    calculate_per_token_loss: bool = True
    moe_router_load_balancing_type: str | list[str] = "aux_loss"
    moe_aux_loss_coeff: NonNegativeFloat | list[NonNegativeFloat] = 0.0
    moe_z_loss_coeff: NonNegativeFloat | None = None
    moe_router_enable_expert_bias: bool | None = None
    moe_router_bias_update_rate: NonNegativeFloat | None = None
    mtp_num_layers: NonNegativeInt | None = None
    mtp_loss_scaling_factor: NonNegativeFloat = 0.1


def scheduled_objective(cell: Cell) -> Objective:
    """The loss under Megatron's own schedule."""
    declared = read_options(_Losses, cell.backend.options)
    objective = Objective(loss_mean="tokens" if declared.calculate_per_token_loss else "microbatches")
    if depth := declared.mtp_num_layers:
        if gap := _prediction_gap(cell, depth):
            raise CannotFollow(f"Megatron's mtp_num_layers {gap}")
        objective = objective.but(prediction_depth=depth, prediction_factor=declared.mtp_loss_scaling_factor)
    return _with_router_losses(objective, cell, declared) if cell.model.traits.moe_layers else objective


def router_bias_rate(cell: Cell) -> float:
    """A family with such a bias leaves it as it is, as Hugging Face does, until an option asks for more."""
    declared = read_options(_Losses, cell.backend.options)
    rate, is_on = declared.moe_router_bias_update_rate, declared.moe_router_enable_expert_bias
    if not cell.model.traits.moe_layers or is_on is False:
        return 0.0
    if not _fields(cell).get("moe_router_enable_expert_bias"):
        return 0.0
    return _USUAL_BIAS_RATE * bool(is_on) if rate is None else rate


def _with_router_losses(objective: Objective, cell: Cell, declared: _Losses) -> Objective:
    asked, fields = cell.model.traits.balancing_coefficient, _fields(cell)
    if declared.moe_router_enable_expert_bias and not fields.get("moe_router_enable_expert_bias"):
        raise CannotFollow(
            f"Megatron's moe_router_enable_expert_bias, since {cell.model.name} has no such bias"
        )
    kinds, coefficients = as_list(declared.moe_router_load_balancing_type), declared.moe_aux_loss_coeff
    coefficients = coefficients if isinstance(coefficients, list) else [coefficients] * len(kinds)
    by_kind = dict(zip(kinds, coefficients, strict=False))
    by_row, by_all = by_kind.get("seq_aux_loss", 0.0), by_kind.get("global_aux_loss", 0.0)
    if asked and by_kind.keys() & {"seq_aux_loss", "global_aux_loss"} and not any(coefficients):
        raise CannotFollow(f"Megatron's {kinds[0]} with no moe_aux_loss_coeff")
    # A loss that the model asks for counts even if the options turn it off, so that dropping it fails.
    if coefficient := by_kind.get("aux_loss") or (0.0 if by_row or by_all else asked):
        objective = objective.but(balancing_loss="per_layer", balancing_coefficient=coefficient)
    routers = RouterLosses(z_loss=declared.moe_z_loss_coeff or 0.0)
    if coefficient or by_row or by_all:
        is_sigmoid = fields.get("moe_router_score_function") == "sigmoid"
        routers = routers.but(
            row_balancing=by_row,
            global_balancing=by_all,
            is_sigmoid=is_sigmoid,
            counts_best_scores=is_sigmoid or "moe_router_num_groups" in fields,
        )
    return objective.but(routers=routers)


def _fields(cell: Cell) -> dict[str, Any]:
    """What the model needs of Megatron's. There is nothing if it has a gap, and so does not run."""
    traits = cell.model.traits
    return {} if any(find_gaps(traits)) else transformer_settings(traits) | model_settings(traits)


def _prediction_gap(cell: Cell, depth: int) -> str | None:
    traits, options = cell.model.traits, cell.backend.options
    if cell.model.adapter or cell.backend.checkpoint or cell.backend.export or cell.model.trust_remote_code:
        return "with an adapter, remote code, a `checkpoint` or an `export`"
    if _fields(cell).get("position_embedding_type") not in ("rope", "yarn") or any(traits.windows):
        return "in a model with windows or without RoPE"
    if traits.num_layers - 1 in traits.recurrent_layers or len(traits.anatomy.parts[-1]) != 2:
        return "after a block that is not an attention and an MLP"
    if cell.layout.cp > 1:
        return "under cp"
    if depth > 1 and cell.input.needs_mask:
        return "above 1 with packing or left padding, where under a mask it predicts across documents"
    others = (name for name in options if matches(name, "mtp_*") and name not in _Losses.model_fields)
    return next((f"with {name}" for name in others if not is_off(options[name])), None)
