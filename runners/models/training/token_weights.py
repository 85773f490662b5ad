"""Each token's weight in the loss. The reference runs documents alone, and so needs the mean as weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from runners.cell import USUAL_MICROBATCHES, Computation
from runners.models.batch import Batch
from runners.recipe import ZPositions


def count_microbatches(cell: Computation, batch: Batch) -> int:
    """The number of microbatches that each data-parallel rank runs for one batch."""
    if cell.input.microbatches:
        return cell.input.microbatches
    count = min(USUAL_MICROBATCHES, math.ceil(len(batch.rows) / cell.layout.dp))
    # An interleaved schedule runs microbatches in groups of pp, so round up to a multiple of pp.
    return math.ceil(count / cell.layout.pp) * cell.layout.pp if cell.layout.vp > 1 else count


def microbatch_tokens(cell: Computation, batch: Batch) -> list[Tensor]:
    """The tokens of each microbatch, one data-parallel rank after another."""
    return [tokens for rank in microbatches_by_rank(cell, batch) for tokens in rank]


def microbatches_by_rank(cell: Computation, batch: Batch) -> list[list[Tensor]]:
    dp = cell.layout.dp
    if batch.is_recorded:
        found = batch.recorded_microbatches().items()
        return [
            [torch.tensor(tokens).long() for (own, _), tokens in found if own == rank] for rank in range(dp)
        ]
    count = count_microbatches(cell, batch)
    shares = [batch.microbatches(rank, dp, count) for rank in range(dp)]
    return [[microbatch.tokens[microbatch.tokens >= 0] for microbatch in share] for share in shares]


def loss_weights(cell: Computation, batch: Batch) -> Tensor:
    """The factor of each token's cross entropy in the loss, [tokens]."""
    return _mean(cell, batch, batch.labelled)


def z_weights(cell: Computation, batch: Batch, weights: Tensor) -> Tensor:
    """The share of each position in a z-loss, [tokens]. `weights` are those of the cross entropies."""
    if cell.objective.z_positions == "the labelled positions":
        return weights
    return _mean(cell, batch, z_mask(cell.objective.z_positions, batch))


def z_mask(positions: ZPositions, batch: Batch) -> Tensor:
    if positions == "the labelled positions":
        return batch.labelled
    mask = torch.ones(batch.num_tokens, dtype=torch.bool)
    if positions == "every position but a row's last":
        lengths = [sum(len(document.ids) for document in row.documents) for row in batch.rows]
        mask[torch.tensor(lengths).cumsum(0) - 1] = False
    return mask


def predicted_ahead(batch: Batch, depth: int) -> Tensor:
    """Whether a position `depth` places earlier in its document predicts each token's label, [tokens]."""
    positions = torch.cat([torch.arange(len(document.ids)) for document in batch.documents])
    return batch.labelled & (positions >= depth)


def prediction_weights(cell: Computation, batch: Batch, depth: int) -> Tensor:
    """The factor of each label's cross entropy at that depth of the prediction head, [tokens].

    Under a mean over tokens, the divisor is that of the main loss, as in DeepSeek-V3's paper.
    """
    objective, mask = cell.objective, predicted_ahead(batch, depth)
    is_per_token = objective.loss_mean == "tokens"
    mean = mask.double() / batch.num_labels if is_per_token else _mean(cell, batch, mask)
    return objective.prediction_factor / objective.prediction_depth * mean


def _mean(cell: Computation, batch: Batch, mask: Tensor) -> Tensor:
    if cell.objective.loss_mean == "tokens":
        return mask.double() / mask.sum()
    return _mean_of_means(mask, microbatch_tokens(cell, batch))


def _mean_of_means(mask: Tensor, groups: Sequence[Tensor]) -> Tensor:
    weights = mask.double()
    for tokens in groups:
        weights[tokens] /= len(groups) * weights[tokens].sum().clamp(min=1)
    return weights


@dataclass(frozen=True)
class OtherMean:
    """A wrong way to average the loss, which may explain a failure."""

    name: str
    weights: Tensor  # [tokens]
    hint: str = ""
    is_any_multiple: bool = False  # any multiple of these weights has the same cause


def other_means(cell: Computation, batch: Batch) -> list[OtherMean]:
    """The averages that are commonly taken in place of the mean over tokens, where they differ from it."""
    if cell.objective.loss_mean != "tokens" or cell.objective.is_another_loss or cell.layout.cp > 1:
        return []
    by_rank = microbatches_by_rank(cell, batch)
    documents = torch.arange(batch.num_tokens).split([len(document.ids) for document in batch.documents])
    means = [
        OtherMean(
            "the mean of microbatch means",
            _mean_of_means(batch.labelled, microbatch_tokens(cell, batch)),
            "; if that is meant, declare loss_mean: microbatches",
        ),
        OtherMean(
            "the mean of the ranks' means",
            _mean_of_means(batch.labelled, [torch.cat(rank) for rank in by_rank]),
            "; each rank divides by its own count of tokens, as with average_tokens_across_devices=False",
        ),
        OtherMean("the mean of the documents' means", _mean_of_means(batch.labelled, documents)),
    ]
    if means[0].weights.allclose(means[1].weights):
        means[0] = replace(means[0], name=f"{means[0].name}, with one microbatch on each rank")
    distinct = [OtherMean("", loss_weights(cell, batch))]
    for mean in means:
        if not any(mean.weights.allclose(earlier.weights) for earlier in distinct):
            distinct.append(mean)
    return distinct[1:]


def last_microbatches(cell: Computation, batch: Batch) -> list[OtherMean]:
    by_rank = microbatches_by_rank(cell, batch)
    if cell.objective.is_another_loss or cell.layout.cp > 1 or len(by_rank[0]) < 2:
        return []
    weights = loss_weights(cell, batch)
    last = torch.cat([rank[-1] for rank in by_rank])
    kept = torch.zeros_like(weights).index_copy(0, last, weights[last])
    return [OtherMean("the last microbatch alone", kept, ", as when zero_grad runs for each", True)]


def balancing_weights(cell: Computation, batch: Batch, routing: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For each router, the factor of each probability in the balancing loss, [tokens, experts].

    A microbatch's balancing loss is the sum over experts of the share of tokens that an expert got, times
    its mean probability. Given the routing, that is linear in the probabilities.
    """
    objective = cell.objective
    traits = cell.model.traits
    weights = {name: torch.zeros_like(counts, dtype=torch.float64) for name, counts in routing.items()}
    groups = microbatch_tokens(cell, batch)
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
