"""Reads a script's loss off its gradient at the logits.

For a sum of cross entropies with factors w, that gradient is w × (softmax - one-hot) at each position.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runners.models.batch import IGNORED
from runners.observe.pieces import Kind
from runners.observe.sink import Sink
from runners.trace.loss_record import LossShape, loss_tolerance


@dataclass
class Outputs:
    """One pass's outputs in fp32 on the CPU, and the gradients that reached them: [rows, length, ...]."""

    logits: Tensor | None = None
    logit_gradient: Tensor | None = None
    token_losses: Tensor | None = None  # of a fused head, which makes no logits
    token_weights: Tensor | None = None  # the gradient at those
    # The model's own loss times its gradient, if that goes past the logits which the script is given.
    own_loss_part: float | None = None
    # The nodes of autograd's graph at which those gradients are read.
    nodes: tuple[Any, ...] = ()

    def losses(self, targets: Tensor) -> Tensor | None:
        if self.token_losses is not None or self.logits is None:
            return self.token_losses
        return F.cross_entropy(self.logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(
            targets
        )


@dataclass(frozen=True)
class PassLoss:
    weights: Tensor  # the w that fits each position best
    sizes: Tensor  # the norm of softmax - one-hot. Where it is small, w is uncertain and matters little
    total: float  # the sum of the cross entropies with those factors
    magnitude: float  # the same with no signs
    misfit: float = 0.0  # the share of the gradient that they leave unexplained
    gradient: Tensor | None = None

    @classmethod
    def of(cls, outputs: Outputs, targets: Tensor) -> "PassLoss | None":
        """None if no gradient was seen at any token's output."""
        losses, is_labelled = outputs.losses(targets), targets != IGNORED
        if losses is None:
            return None
        losses = losses.where(is_labelled, 0.0).double()
        weights = is_labelled * (outputs.own_loss_part or 0.0) / (losses.sum().item() or math.inf)
        if outputs.logits is None or outputs.logit_gradient is None:
            if outputs.token_weights is None and outputs.own_loss_part is None:
                return None
            weights = weights + (0.0 if outputs.token_weights is None else outputs.token_weights)
            return cls(weights, is_labelled.float(), *_sums(weights, losses))
        shape = outputs.logits.softmax(-1)
        shape.scatter_add_(-1, targets.clamp(min=0)[..., None], -torch.ones_like(shape[..., :1]))
        sizes = shape.mul_(is_labelled[..., None]).norm(dim=-1)
        gradient = outputs.logit_gradient + weights[..., None] * shape
        weights = torch.linalg.vecdot(gradient, shape) / sizes.square().clamp(min=1e-30)
        rest = gradient - weights[..., None] * shape
        misfit = rest.norm(dim=-1).norm().item() / (gradient.norm(dim=-1).norm().item() or 1.0)
        return cls(weights, sizes, *_sums(weights, losses), misfit, gradient)

    def report(self, sink: Sink, tokens: Tensor, shape: LossShape, loss_scale: float) -> None:
        weights = self.weights / loss_scale
        if shape == "other" and self.gradient is not None:
            sink.by_token(Kind.LOGIT_GRAD, "", self.gradient / loss_scale, tokens)
            weights = torch.zeros_like(weights)
        sink.by_token(Kind.TOKEN_WEIGHT, "", torch.stack([weights.float(), self.sizes], -1), tokens)


def _sums(weights: Tensor, losses: Tensor) -> tuple[float, float]:
    terms = weights * losses
    return terms.sum().item(), terms.abs().sum().item()


def shape_of(
    passes: Sequence[PassLoss | None], value: float | None, dtype: torch.dtype, is_rounded: bool
) -> LossShape:
    """`value` is the loss, if it should have no other term. With `is_rounded`, it was computed in 16 bits."""
    seen, tolerance = [loss for loss in passes if loss], loss_tolerance(dtype)
    if len(seen) < len(passes):
        return "unseen"
    if any(loss.misfit > tolerance for loss in seen):
        return "other"
    if not is_rounded:  # the rounding of the gradient then averages out over the tokens
        tolerance = max(loss_tolerance(torch.float32), tolerance / 8)
    total, magnitude = sum(loss.total for loss in seen), sum(loss.magnitude for loss in seen)
    return "other" if value is not None and abs(value - total) > tolerance * magnitude else "weighted"


def reaches_weights(roots: Iterable[Any], barriers: Collection[Any]) -> bool:
    """Whether a gradient can flow from these nodes of autograd's graph to a leaf, past none of `barriers`."""
    return any(hasattr(node, "variable") for node in _nodes(roots, barriers))


def has_16_bit_values(roots: Iterable[Any], barriers: Collection[Any]) -> bool:
    """Of the results between those nodes. autograd has no public getter for their dtypes."""
    return any(
        result.dtype.itemsize < 4 for node in _nodes(roots, barriers) for result in node._input_metadata
    )


def _nodes(roots: Iterable[Any], barriers: Collection[Any]) -> Iterator[Any]:
    waiting, seen = list(roots), set(barriers)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            yield node
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
