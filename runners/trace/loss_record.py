"""What one rank saw of the loss of one step."""

from typing import Literal

import torch

from runners.base.records import Record

# What the gradient at the logits shows of a loss. `weighted` is a sum of the tokens' cross entropies, each
# with a factor. `unseen` is a loss that the script computes past the logits, as a fused kernel does.
LossShape = Literal["weighted", "other", "unseen"]


def loss_tolerance(dtype: torch.dtype) -> float:
    """The share by which rounding can take a loss, or its gradient at the logits, from its formula."""
    return max(2e-5, 2 * torch.finfo(dtype).eps)


class LossRecord(Record):
    """An engine does as it is told, so it leaves these as they are. So does a stage that has no head."""

    balancing_coefficient: float = 0.0
    labels_padding: bool = False
    loss_shape: LossShape = "weighted"
    has_whole_gradient: bool = True  # all of the loss's gradient was recorded, at the logits
