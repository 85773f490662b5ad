"""What one rank saw of the loss of one step."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from runners.base.records import Record
from runners.formulas import Formula

# What the gradient at the logits shows of a loss. `weighted` is a sum of the tokens' cross entropies, each
# with a factor. `unseen` is a loss that the script computes past the logits, as a fused kernel does.
LossShape = Literal["weighted", "other", "unseen"]
# How much of the way from the logits to the loss is computed in 16 bits.
Rounding = Literal["none", "some terms", "all"]
FP32_SUM = 3e-6  # how closely a sum of token losses in fp32 meets the exact one


def loss_tolerance(dtype: torch.dtype) -> float:
    """The share by which rounding can take a loss, or its gradient at the logits, from its formula."""
    return max(2e-5, 2 * torch.finfo(dtype).eps)


class LossTerms(NamedTuple):
    """What each position's gradient at the logits has of three vectors: one-hot, uniform and softmax.

    A cross entropy, label smoothing and a z-loss need no others. A vector of their span has three
    coordinates: its label's column, the sum of the other columns, and how those vary with the softmax.
    """

    gradient: Tensor  # [..., 3]
    softmax: Tensor  # [..., 3]
    rest: Tensor  # the norm of the gradient outside that span
    logsumexp: Tensor
    mean_logit: Tensor

    def packed(self) -> Tensor:
        return torch.cat([self.gradient, self.softmax, torch.stack(self[2:], -1)], -1)

    @classmethod
    def unpacked(cls, values: Tensor) -> "LossTerms":
        return cls(values[..., :3], values[..., 3:6], *values[..., 6:].unbind(-1))

    @property
    def misfit(self) -> float:
        """The share of the gradient that lies outside the span."""
        return self.rest.norm().item() / (self.gradient.norm().item() or 1.0)


class DeclaredLoss(Record):
    """What a trainer's settings say of its loss."""

    formula: Formula | None = None
    uncovered: str | None = None  # a setting for which there is no formula
    temperature: float = 1.0  # that of the log-probabilities of its fused head
    has_fewer_tokens: bool = False  # those are normalised over the tokens that the sampler could draw


class LossRecord(Record):
    """An engine does as it is told, so it leaves these as they are. So does a stage that has no head."""

    balancing_coefficient: float = 0.0
    declared: DeclaredLoss = DeclaredLoss()
    labels_padding: bool = False
    loss_shape: LossShape = "weighted"
    rounding: Rounding = "none"
    reaches_padding: bool = False  # it has a term at positions of padding that have no label
    has_whole_gradient: bool = True  # all of the loss's gradient was recorded
