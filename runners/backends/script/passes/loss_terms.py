"""Reduces the gradient at the logits to what label smoothing and a z-loss change in it."""

from collections.abc import Callable

import torch
from torch import Tensor

from runners.models.batch import IGNORED
from runners.observe import spill
from runners.trace.loss_record import LossTerms

_SAME_RATIO = 0.25  # a logsumexp in bf16 rounds its softmax by a few percent


def loss_terms(logits: Tensor, gradient: Tensor, targets: Tensor) -> LossTerms:
    """Of tensors [rows, length, vocabulary]."""

    def packed(logits: Tensor, gradient: Tensor, labels: Tensor) -> Tensor:
        return _of_positions(logits, gradient, labels[:, None]).packed()

    return LossTerms.unpacked(by_position(packed, logits, gradient, targets.clamp(min=0)))


def by_position(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Applies it to a few positions of [rows, length, ...] at a time, whose logits then stay in the cache."""
    flat = [tensor.flatten(0, 1) for tensor in tensors]
    results = [function(*(tensor[part] for tensor in flat)) for part in spill.parts(flat[0].shape)]
    return torch.cat(results).unflatten(0, tensors[0].shape[:2])


def _of_positions(logits: Tensor, gradient: Tensor, labels: Tensor) -> LossTerms:
    vocab_size, softmax = logits.shape[-1], logits.softmax(-1)

    def split(vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The label's column, the sum of the others, and the others less their mean."""
        others = vectors.scatter(-1, labels, 0.0)
        total = others.sum(-1, keepdim=True)
        centred = others.sub_(total / (vocab_size - 1)).scatter_(-1, labels, 0.0)
        return vectors.gather(-1, labels), total, centred

    *of_softmax, direction = split(softmax)
    *of_gradient, centred = split(gradient)
    spread = direction.norm(dim=-1, keepdim=True)
    torch.div(direction, spread.clamp(min=1e-30), out=direction)  # `div_` is watched, as a possible clip
    along = (centred * direction).sum(-1, keepdim=True)
    # In this unit the third coordinate is rounded about as coarsely as the other two.
    unit = spread.clamp(min=vocab_size**-0.5)
    return LossTerms(
        gradient=torch.cat([*of_gradient, along / unit], -1),
        softmax=torch.cat([*of_softmax, spread / unit], -1),
        rest=centred.addcmul_(along, direction, value=-1).norm(dim=-1),
        logsumexp=logits.logsumexp(-1),
        mean_logit=logits.mean(-1),
    )


def has_z_loss_alone(logits: Tensor, gradient: Tensor) -> Tensor:
    """The positions whose gradient is a multiple of their softmax, and which therefore have no label."""

    def is_multiple(logits: Tensor, gradient: Tensor) -> Tensor:
        due = logits.softmax(-1).mul_(gradient.sum(-1, keepdim=True))
        is_near = ((gradient - due).abs() <= _SAME_RATIO * due.abs()) | (gradient == 0)
        return is_near.all(-1) & gradient.any(-1)

    return by_position(is_multiple, logits, gradient)


def smoothed_targets(logits: Tensor, gradient: Tensor, next_ids: Tensor) -> Tensor:
    """The labels under label smoothing, where the signs of the gradient do not show them."""
    lowest = gradient.argmin(-1)
    candidates = torch.stack([next_ids.where(next_ids != IGNORED, lowest), lowest, logits.argmax(-1)])
    rests = torch.stack([loss_terms(logits, gradient, labels).rest for labels in candidates])
    # The next token is kept unless another fits far better.
    rests[0] /= 10
    return candidates.gather(0, rests.argmin(0, keepdim=True))[0].masked_fill(~gradient.any(-1), IGNORED)
