"""The losses of TRL's trainers, from their papers. Each gets a step's microbatches, rank after rank."""

import math
from collections.abc import Sequence
from typing import assert_never

import torch
import torch.nn.functional as F
from torch import Tensor

from runners.formulas import Dft, Dpo, DpoTerm, Formula, Grpo, Rewards, SamplerWeights
from runners.objective import OWN_LOG_PROBS, Scored

Microbatches = Sequence[Sequence[Scored]]


def formula_loss(formula: Formula, microbatches: Microbatches) -> Tensor:
    match formula:
        case Dft():
            # Wu et al., 2025: each token counts as much as the model believes it.
            log_probs = torch.cat([one.log_probs for documents in microbatches for one in documents])
            return -(log_probs.detach().exp() * log_probs).mean()
        case Rewards():
            return torch.stack([_pairs(formula, documents) for documents in microbatches]).mean()
        case Dpo():
            return torch.stack([_dpo(formula, documents) for documents in microbatches]).mean()
        case Grpo():
            return _grpo(formula, microbatches)


def _pairs(rewards: Rewards, documents: Sequence[Scored]) -> Tensor:
    chosen, rejected = torch.stack([one.log_probs.sum() for one in documents]).view(2, -1)
    margins = torch.tensor([float(one.fields.get("margin", 0.0)) for one in documents[: len(chosen)]])
    return (F.softplus(rejected + margins - chosen) + rewards.centring * (chosen + rejected).square()).mean()


def _dpo(dpo: Dpo, documents: Sequence[Scored]) -> Tensor:
    """A microbatch has its chosen answers first, and then its rejected ones in the same order."""
    return torch.stack([weight * _dpo_term(dpo, term, documents).mean() for term, weight in dpo.terms]).sum()


def _dpo_term(dpo: Dpo, term: DpoTerm, documents: Sequence[Scored]) -> Tensor:
    log_ratios = torch.stack([(one.log_probs - one.initial_log_probs).sum() for one in documents])
    if term in ("ipo", "sigmoid_norm"):
        log_ratios = log_ratios / torch.tensor([max(1, len(one.log_probs)) for one in documents])
    chosen, rejected = (dpo.beta * log_ratios).view(2, -1)  # the rewards
    margin = chosen - rejected
    match term:
        case "sigmoid" | "sigmoid_norm":  # Rafailov et al., 2023
            return F.softplus(-margin)
        case "hinge":  # Zhao et al., 2023
            return (1 - margin).clamp(min=0)
        case "ipo":  # Azar et al., 2023
            return ((margin - 0.5) / dpo.beta).square()
        case "robust":  # Chowdhury et al., 2024
            flips = dpo.label_smoothing
            return ((1 - flips) * F.softplus(-margin) - flips * F.softplus(margin)) / (1 - 2 * flips)
        case "bco_pair":  # Jung et al., 2024
            return F.softplus(-chosen) + F.softplus(rejected)
        case "nca_pair":  # Chen et al., 2024
            return F.softplus(-chosen) + (F.softplus(chosen) + F.softplus(rejected)) / 2
        case "sppo_hard":  # Wu et al., 2024
            return ((chosen - 0.5).square() + (rejected + 0.5).square()) / dpo.beta**2
        case "apo_zero":  # D'Oosterlinck et al., 2024
            return (-chosen).sigmoid() + rejected.sigmoid()
        case "apo_down":
            return chosen.sigmoid() + (-margin).sigmoid()
        case "sft":
            return -torch.cat([one.log_probs for one in documents[: len(chosen)]])
    assert_never(term)


def _grpo(grpo: Grpo, microbatches: Microbatches) -> Tensor:
    losses = [[_token_losses(grpo, one) for one in documents] for documents in microbatches]
    by_document = [tokens for documents in losses for tokens in documents]
    total = torch.cat(by_document).sum()
    match grpo.mean:
        case "grpo":  # Shao et al., 2024
            return torch.stack([_mean(tokens) for tokens in by_document]).mean()
        case "bnpo":
            return torch.stack([_mean(torch.cat(documents)) for documents in losses]).mean()
        case "dr_grpo":  # Liu et al., 2025
            return total / (len(by_document) * grpo.max_length)
        case "dapo" if grpo.share_of_rollout == 1:  # Yu et al., 2025
            return total / max(1, sum(map(len, by_document)))
        case _:  # the same, where the tokens of a whole rollout are counted
            return total / (
                grpo.share_of_rollout * microbatches[0][0].fields["num_items_in_batch"].clamp(min=1)
            )


def _mean(values: Tensor) -> Tensor:
    return values.sum() / max(1, len(values))


def _token_losses(grpo: Grpo, document: Scored) -> Tensor:
    """Of the tokens that the policy drew, which a tool's are not."""
    is_drawn = torch.ones_like(document.columns, dtype=torch.bool)
    if "tool_mask" in document.fields:
        is_drawn = document.at_labels("tool_mask") != 0

    def given(name: str) -> Tensor:
        return document.at_labels(name)[is_drawn]

    log_probs, own, advantages = document.log_probs[is_drawn], given(OWN_LOG_PROBS), given("advantages")
    is_on_policy = "old_per_token_logps" not in document.fields
    own_old = own if is_on_policy else given("old_per_token_logps")
    log_ratios = log_probs - (log_probs.detach() if is_on_policy else own_old)
    ratios, own_ratios = (
        (_mean(values).expand_as(values) if grpo.has_sequence_ratios else values).exp()  # Zheng et al., 2025
        for values in (log_ratios, own - own_old)
    )
    # Rounding alone can take a ratio across a bound, so the script's own ratios say which are clipped.
    high, low = 1 + grpo.epsilon_high, 1 - grpo.epsilon_low
    delta = grpo.delta or math.inf
    clipped = own_ratios.clamp(max=min(high, delta)).where(
        advantages > 0, own_ratios.clamp(low, max(high, delta))
    )
    losses = -ratios.where(clipped == own_ratios, clipped) * advantages
    if grpo.sampler:
        losses = losses * _sampler_weights(grpo.sampler, own_old - given("sampling_per_token_logps"))
    if not grpo.beta:
        return losses
    is_given = grpo.reference == "given"
    reference = given("ref_per_token_logps") if is_given else document.initial_log_probs[is_drawn]
    # Schulman's estimator of the KL divergence, which is never negative.
    divergences = (reference - log_probs).expm1() - (reference - log_probs)
    return losses + grpo.beta * divergences * (log_ratios.exp() if grpo.weighs_divergence else 1.0)


def _sampler_weights(sampler: SamplerWeights, log_ratios: Tensor) -> Tensor:
    """They correct for a sampler whose probabilities are not quite the trainer's. NaN: it gave none."""
    log_ratios = log_ratios.nan_to_num(0.0)
    weights = (log_ratios.sum() if sampler.is_of_sequences else log_ratios).exp()
    bounded = weights.clamp(sampler.least, sampler.most)
    return weights * (bounded == weights) if sampler.masks else bounded
