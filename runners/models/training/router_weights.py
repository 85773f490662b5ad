"""Each token's weight in the routers' further losses: balancing by row and over all ranks, and the z-loss.

A balancing loss is `experts / k × Σ (an expert's share of the tokens) × (its mean probability)`. Given the
routing, that is linear in the probabilities. Under a mean over tokens, each term weighs as its tokens over
the batch's labels, and else as one microbatch.
"""

import torch
from torch import Tensor

from runners.cell import Computation
from runners.models.batch import Batch
from runners.models.training.token_weights import microbatch_tokens, microbatches_by_rank


def best_scores_name(router: str) -> str:
    """The name under which each token's best scores are recorded, as if a second router had chosen them."""
    return f"{router}.best_scores"


def row_balancing_weights(cell: Computation, batch: Batch, counts: Tensor) -> Tensor:
    """The factor of each probability, if each row is balanced by itself. All are [tokens, experts]."""
    lengths = [sum(len(document.ids) for document in row.documents) for row in batch.rows]
    row_of = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    weights = torch.zeros_like(counts, dtype=torch.float64)
    microbatches = microbatch_tokens(cell, batch)
    for tokens in microbatches:
        rows = row_of[tokens].unique()
        for row in rows:
            own = tokens[row_of[tokens] == row]
            share = counts[own].double().mean(0)
            weights[own] = share * _token_weight(cell, batch, own, len(microbatches) * len(rows))
    return cell.objective.routers.row_balancing * _over_even_share(cell) * weights


def global_balancing_weights(cell: Computation, batch: Batch, counts: Tensor) -> Tensor:
    """The same, if the shares are those of all ranks' microbatches up to the token's own."""
    weights = torch.zeros_like(counts, dtype=torch.float64)
    turns = [torch.cat(of_ranks) for of_ranks in zip(*microbatches_by_rank(cell, batch), strict=True)]
    for number, tokens in enumerate(turns):
        share = counts[torch.cat(turns[: number + 1])].double().mean(0)
        weights[tokens] = share * _token_weight(cell, batch, tokens, len(turns))
    return cell.objective.routers.global_balancing * _over_even_share(cell) * weights


def router_z_weights(cell: Computation, batch: Batch) -> Tensor:
    """The factor of the square of each token's logsumexp, in every router, [tokens]."""
    weights = torch.zeros(batch.num_tokens, dtype=torch.float64)
    microbatches = microbatch_tokens(cell, batch)
    for tokens in microbatches:
        weights[tokens] = _token_weight(cell, batch, tokens, len(microbatches))
    return cell.objective.routers.z_loss * weights


def _token_weight(cell: Computation, batch: Batch, tokens: Tensor, num_terms: int) -> float:
    """In a mean over `tokens`, which is one of `num_terms` in the step."""
    return 1 / (batch.num_labels if cell.objective.loss_mean == "tokens" else max(1, len(tokens)) * num_terms)


def _over_even_share(cell: Computation) -> float:
    return cell.model.traits.num_experts / cell.model.traits.experts_per_token
