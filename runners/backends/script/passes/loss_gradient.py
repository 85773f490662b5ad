"""Reads a script's loss off its gradient at the logits.

For a sum of cross entropies with factors w, that gradient is w × (softmax - one-hot) at each position.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from runners.backends.script.passes.loss_graph import before_cast, nodes_between
from runners.backends.script.passes.loss_terms import by_position, loss_terms
from runners.models.batch import IGNORED
from runners.observe.pieces import Kind
from runners.observe.sink import Sink
from runners.trace.loss_record import LossShape, LossTerms, loss_tolerance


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
    is_watched: bool = False  # so are the logits from before a copy
    # Other places at which the loss's gradient may enter the model.
    hidden_states: GradientEdge | None = None
    hidden_gradient: Tensor | None = None  # what reached those, but not through the logits
    imbalance: GradientEdge | None = None  # the experts' balancing loss
    imbalance_factor: float = 0.0
    imbalance_part: float = 0.0  # its value times that factor
    # By the number of a row, its share of the batch's other tensors.
    fields: dict[int, dict[str, float | tuple[float, ...]]] = field(default_factory=dict)

    def see_hidden_states(self, hidden: Tensor) -> None:
        if hidden.requires_grad:
            self.hidden_states = get_gradient_edge(hidden)

    def see_imbalance(self, imbalance: Tensor) -> None:
        if not imbalance.requires_grad:
            return
        self.imbalance, value = before_cast(get_gradient_edge(imbalance)), imbalance.item()
        self.nodes += (self.imbalance.node,)

        def reached(gradients: Sequence[Tensor]) -> None:
            self.imbalance_factor += gradients[0].item()
            self.imbalance_part = self.imbalance_factor * value

        self.imbalance.node.register_prehook(reached)

    def watch_original_logits(self) -> None:
        """Call this before a backward pass, in case the script got only a copy of the loss's logits."""
        if self.logits is None or self.is_watched or len(self.nodes) < 2 or self.nodes[0] is None:
            return
        self.is_watched, shape = True, self.logits.shape
        original = before_cast(GradientEdge(self.nodes[0], 0))

        def reached(gradients: Sequence[Tensor | None]) -> None:
            gradient = gradients[original.output_nr]
            if self.own_loss_part is not None and type(gradient) is Tensor and gradient.shape == shape:
                self.logit_gradient = gradient.detach().to("cpu", torch.float32, copy=True)
                self.own_loss_part = None

        if original.node is not self.nodes[0]:
            original.node.register_prehook(reached)

    def losses(self, targets: Tensor) -> Tensor | None:
        if self.token_losses is not None or self.logits is None:
            return self.token_losses
        if self.logits.shape[-1] == 1:  # a reward takes the place of a log-probability
            return -self.logits[..., 0] * (targets != IGNORED)
        return by_position(partial(F.cross_entropy, reduction="none"), self.logits, targets)


@dataclass(frozen=True)
class PassLoss:
    weights: Tensor  # the w that fits each position best
    sizes: Tensor  # the norm of softmax - one-hot. Where it is small, w is uncertain and matters little
    total: float  # the sum of the cross entropies with those factors
    magnitude: float  # the same with no signs
    misfit: float = 0.0  # the share of the gradient that they leave unexplained
    gradient: Tensor | None = None
    terms: LossTerms | None = None

    @classmethod
    def of(cls, outputs: Outputs, targets: Tensor) -> "PassLoss | None":
        """None if no gradient was seen at any token's output."""
        losses, is_labelled = outputs.losses(targets), targets != IGNORED
        if losses is None:
            return None
        losses = losses.where(is_labelled, 0.0).double()
        own_part = outputs.own_loss_part - outputs.imbalance_part if outputs.own_loss_part else 0.0
        weights = is_labelled * own_part / (losses.sum().item() or math.inf)
        if outputs.logits is None or outputs.logit_gradient is None:
            if outputs.token_weights is None and outputs.own_loss_part is None:
                return None
            weights = weights + (0.0 if outputs.token_weights is None else outputs.token_weights)
            return cls(weights, is_labelled.float(), *_sums(weights, losses))
        if outputs.logits.shape[-1] == 1:
            weights = -outputs.logit_gradient[..., 0].double()
            return cls(weights, is_labelled.float(), *_sums(weights, losses))
        gradient = outputs.logit_gradient
        if own_part:
            gradient = gradient + weights[..., None] * by_position(_slopes, outputs.logits, targets)
        weights, sizes, rests, norms = by_position(_fit, outputs.logits, gradient, targets).unbind(-1)
        misfit = rests.norm().item() / (norms.norm().item() or 1.0)
        terms = loss_terms(outputs.logits, gradient, targets)
        return cls(weights, sizes, *_sums(weights, losses), misfit, gradient, terms)

    def report(self, sink: Sink, tokens: Tensor, shape: LossShape, loss_scale: float) -> None:
        weights = self.weights / loss_scale
        if self.terms:
            terms = self.terms._replace(
                gradient=self.terms.gradient / loss_scale, rest=self.terms.rest / loss_scale
            )
            sink.by_token(Kind.LOSS_TERMS, "", terms.packed(), tokens)
        if shape == "other" and self.gradient is not None:
            sink.by_token(Kind.LOGIT_GRAD, "", self.gradient / loss_scale, tokens)
            weights = torch.zeros_like(weights)
        sink.by_token(Kind.TOKEN_WEIGHT, "", torch.stack([weights.float(), self.sizes], -1), tokens)


def _slopes(logits: Tensor, targets: Tensor) -> Tensor:
    """softmax - one-hot of [positions, vocabulary], and 0 where there is no label."""
    slopes = logits.softmax(-1)
    slopes.scatter_add_(-1, targets.clamp(min=0)[:, None], -torch.ones_like(slopes[:, :1]))
    slopes[targets == IGNORED] = 0
    return slopes


def _fit(logits: Tensor, gradient: Tensor, targets: Tensor) -> Tensor:
    """For each position: its w, and the norms of its slopes, of what they leave, and of its gradient."""
    slopes = _slopes(logits, targets).to(gradient.dtype)
    # `norm` would lose the squares of a real vocabulary's small values beside the label's.
    squares = torch.linalg.vecdot(slopes, slopes)
    weights = torch.linalg.vecdot(gradient, slopes) / squares.clamp(min=1e-30)
    rest = torch.addcmul(gradient, weights[:, None], slopes, value=-1, out=slopes)
    return torch.stack([weights, squares.sqrt(), rest.norm(dim=-1), gradient.norm(dim=-1)], -1)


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
    return any(hasattr(node, "variable") for node in nodes_between(roots, barriers))
