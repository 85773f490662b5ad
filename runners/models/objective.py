"""What each token weighs in the objective, for the reference, which runs every document alone."""

from collections.abc import Mapping

import torch
from torch import Tensor

from runners.cell import Cell
from runners.models.batch import Batch

_USUAL_MICROBATCHES = 4


def count_microbatches(cell: Cell, batch: Batch) -> int:
    """The number of microbatches that each data-parallel rank runs for one batch."""
    if cell.input.microbatches:
        return cell.input.microbatches
    count = min(_USUAL_MICROBATCHES, -(-len(batch.rows) // cell.layout.dp))
    # An interleaved schedule runs microbatches in groups of pp, so round up to a multiple of pp.
    return count + -count % cell.layout.pp if cell.layout.vp > 1 else count


def _groups(cell: Cell, batch: Batch) -> list[Tensor]:
    """The tokens of each microbatch on each data-parallel rank."""
    dp, count = cell.layout.dp, count_microbatches(cell, batch)
    return [
        each.tokens[each.tokens >= 0] for rank in range(dp) for each in batch.microbatches(rank, dp, count)
    ]


def loss_weights(cell: Cell, batch: Batch) -> Tensor:
    """For each token, the factor of its cross entropy."""
    weights = batch.labelled.double()
    if cell.objective.loss_mean == "tokens":
        return weights / batch.num_labels
    for tokens in (groups := _groups(cell, batch)):
        weights[tokens] /= len(groups) * weights[tokens].sum().clamp(min=1)
    return weights


def balancing_weights(cell: Cell, batch: Batch, routing: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For each router, the factor of each token's probability for each expert.

    A microbatch's balancing loss is the sum over experts of the share of tokens that an expert got, times
    its mean probability. Given the routing, that is linear in the probabilities.
    """
    objective, traits = cell.objective, cell.model.traits
    weights = {name: torch.zeros_like(counts, dtype=torch.float64) for name, counts in routing.items()}
    groups = _groups(cell, batch)
    for tokens in filter(len, groups):
        shares = {name: counts[tokens].double().mean(0) for name, counts in routing.items()}
        factor = objective.balancing_coefficient * traits.num_experts / len(tokens) / len(groups)
        if objective.balancing_loss == "pooled":
            shares = dict.fromkeys(shares, torch.stack(list(shares.values())).mean(0))
            factor /= len(shares)
        else:
            factor /= traits.experts_per_token
            # Under a mean over tokens, Megatron weighs each microbatch by its tokens, labelled or not.
            if objective.loss_mean == "tokens":
                factor *= len(groups) * len(tokens) / batch.num_labels
        for name, share in shares.items():
            weights[name][tokens] = factor * share
    return weights
