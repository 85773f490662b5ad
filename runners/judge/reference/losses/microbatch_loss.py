"""A step's loss as a sum over its tokens, so that the truth can run backward one microbatch at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from runners.formulas import Dft, Grpo
from runners.jobs.reference import ReferenceSpec
from runners.judge.reference.losses.recorded_gradient import RecordedGradient
from runners.judge.reference.losses.user_objective import Scores, linearise
from runners.models.batch import IGNORED, Batch, Microbatch
from runners.models.training import token_weights
from runners.recipe import Objective

_ZERO_AT_FIRST = (".lora_B.weight", ".lora_B.bias", ".lora_embedding_A")
_NUM_DRAWS = 16
_TYPICAL = 11  # of so many normal errors in order of size, this one is as large as their RMS


@dataclass(frozen=True)
class TokenFactors:
    """What each token's terms are multiplied by, as [tokens]."""

    cross_entropy: Tensor
    of_logsumexp: Mapping[int, Tensor] = field(default_factory=dict)  # by the power that it is raised to
    value: float | None = None  # of the loss, if these factors only stand in for its gradient
    gain: float = 1.0  # how far the loss can move if every token's cross entropy moves by 1
    taken_at: Tensor | None = None  # [2, tokens]: the cross entropies now, and before training

    @classmethod
    def of_mean(cls, spec: ReferenceSpec, batch: Batch, weights: Tensor | None) -> "TokenFactors":
        weights = token_weights.loss_weights(spec, batch) if weights is None else weights
        if not spec.objective.z_loss:
            return cls(weights)
        return cls(weights, {2: spec.objective.z_loss * token_weights.z_weights(spec, batch, weights)})

    @classmethod
    def of_function(
        cls,
        spec: ReferenceSpec,
        batch: Batch,
        scores: Scores,
        initial_losses: Callable[[Batch], Tensor],
        exact: "TokenFactors | None",
    ) -> "TokenFactors":
        """For a floor, `exact` are the truth's."""

        def at(losses: Tensor) -> TokenFactors:
            value, slopes = linearise(spec, batch, Scores(losses[0], scores.logsumexp), losses[1])
            gain = (slopes.losses.abs().sum() + slopes.logsumexp.abs().sum()).item()
            return cls(
                slopes.losses, {1: slopes.logsumexp} if slopes.logsumexp.any() else {}, value, gain, losses
            )

        formula = spec.objective.formula
        is_unused = formula and formula.reference in ("given", "none")
        losses = torch.stack([scores.losses, scores.losses if is_unused else initial_losses(batch)])
        if not exact or exact.taken_at is None:
            return at(losses)
        # A loss such as DPO's rests on a few sums, whose errors can all be small by luck. So the floor's
        # errors are also tried with other signs, and it gets at least their typical effect on the scale.
        generator = torch.Generator().manual_seed(0)
        signs = 2 * torch.randint(2, (_NUM_DRAWS, batch.num_tokens), generator=generator) - 1
        errors = losses - exact.taken_at
        if not isinstance(formula, Grpo | Dft):  # those take each token alone
            errors[0] = errors[0].hypot(rounding_of_sums(batch, losses[0])).copysign(errors[0])
        draws = [at(exact.taken_at + sign * errors) for sign in signs]
        typical = sorted(draws, key=exact._shift_of_scale)[_TYPICAL]
        return max(at(losses), typical, key=exact._shift_of_scale)

    def _shift_of_scale(self, other: "TokenFactors") -> float:
        return ((other.cross_entropy - self.cross_entropy) @ self.cross_entropy).abs().item()

    def loss(self, objective: Objective, microbatch: Microbatch, logits: Tensor, losses: Tensor) -> Tensor:
        """`logits` are [rows, length, vocabulary], and `losses`, their cross entropies, [rows, length]."""

        def weighted(values: Tensor, factors: Tensor) -> Tensor:
            return values.flatten().double() @ factors[microbatch.tokens.flatten()].to(values.device)

        if share := objective.label_smoothing:
            # With the vocabulary in the middle, as scripts often have it, torch rounds its sums the most.
            labels = microbatch.labels.to(losses.device)
            losses = F.cross_entropy(logits.to(losses).mT, labels, reduction="none", label_smoothing=share)
        loss = weighted(losses, self.cross_entropy)
        for power, factors in self.of_logsumexp.items():
            loss = loss + weighted(
                (logits.to(losses) / objective.temperature).logsumexp(-1) ** power, factors
            )
        return loss


def cross_entropies(logits: Tensor, labels: Tensor) -> Tensor:
    if logits.shape[-1] == 1:  # a reward takes the place of a log-probability
        return -logits[..., 0] * (labels != IGNORED)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)


def rounding_of_sums(batch: Batch, losses: Tensor) -> Tensor:
    """Each token's share of the error with which fp32 sums its document's log-probabilities.

    Such a sum is in the hundreds, so it is rounded far more coarsely than any of its terms.
    """
    lengths, shares = [len(document.ids) for document in batch.documents], []
    for own, is_labelled in zip(losses.split(lengths), batch.labelled.split(lengths), strict=True):
        error = torch.finfo(torch.float32).eps * own[is_labelled].sum().abs()
        shares.append(is_labelled * error / is_labelled.sum().clamp(min=1).sqrt())
    return torch.cat(shares)


def balancing_factors(
    spec: ReferenceSpec, batch: Batch, routing: Mapping[str, Tensor], recorded: RecordedGradient | None
) -> dict[str, Tensor]:
    """For each router, the factor of each probability in the balancing loss, [tokens, experts]."""
    if not (recorded and recorded.imbalance.any()):
        return token_weights.balancing_weights(spec, batch, routing) if spec.objective.balances else {}
    # What was recorded is the factor of each microbatch's own balancing loss, by Hugging Face's definition.
    count = len(token_weights.microbatch_tokens(spec, batch))
    summed = spec.but(objective=spec.objective.but(balancing_loss="pooled", balancing_coefficient=count))
    weights = token_weights.balancing_weights(summed, batch, routing)
    return {name: factors * recorded.imbalance[:, None] for name, factors in weights.items()}


def zero_in_reference(spec: ReferenceSpec) -> list[str]:
    """The matrices that switch an adapter off, if the policy's reference is the model without it."""
    if not spec.objective.formula or spec.objective.formula.reference != "without adapter":
        return []
    return [name for name in spec.model.traits.parameters.trained if name.endswith(_ZERO_AT_FIRST)]
