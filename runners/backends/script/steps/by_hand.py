"""Sees what a script's own code does to the gradients between the backward pass and the step.

A division by a count belongs to the gradient. Any other change may be a clip, so the gradient from before it
is kept, and the judge says whether it was one.
"""

import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from runners.backends.script.steps.constructions import ARGUMENTS
from runners.backends.script.steps.stepping import Clipping
from runners.backends.script.wrapping import around, ours

_SCALINGS = {Tensor: ("mul_", "__imul__", "div_", "__itruediv__"), torch: ("_foreach_mul_", "_foreach_div_")}
_CLAMPS = {
    Tensor: ("clamp_", "clip_", "clamp_min_", "clamp_max_"),
    torch: ("_foreach_clamp_min_", "_foreach_clamp_max_"),
}
_FP32_ROUNDING = 2 * torch.finfo(torch.float32).eps
_MANY = 64  # a divisor this large is taken for a count of tokens, or a loss scale


class HandWatch:
    def __init__(self, may_clip: Callable[[], bool], clipping: Callable[[], Clipping]) -> None:
        """`clipping` gives the record of the present step."""
        self._clipping = clipping
        self._num_passes = 0  # backward, in this step
        self._follows_backward = False
        self._parameters: dict[Tensor, None] = {}
        self._left: dict[Tensor, Tensor] = {}  # the very tensors that the last backward pass left
        self._copies: dict[Tensor, Tensor] = {}  # their values then
        self._loss_scale = 1.0

        def watch_scaling(original: Any, written: Any, *operands: Any, **options: Any) -> Any:
            if self._follows_backward and may_clip() and not torch.compiler.is_compiling():
                self._see_scaling(written, next(iter(operands or options.values()), None))
            return original(written, *operands, **options)

        def watch_clamp(original: Any, written: Any, *bounds: Any, **options: Any) -> Any:
            if not (self._follows_backward and may_clip()) or torch.compiler.is_compiling():
                return original(written, *bounds, **options)
            before = self._copies_of(written)
            result = original(written, *bounds, **options)
            self._see_clamp(before)
            return result

        for table, watch in (_SCALINGS, watch_scaling), (_CLAMPS, watch_clamp):
            for owner, names in table.items():
                for name in names:
                    around(name, owner)(watch)

    def forget(self, follows_step: bool) -> None:
        """Call this before each backward pass."""
        self._num_passes = 1 if follows_step else self._num_passes + 1
        self._follows_backward, self._left, self._copies = False, {}, {}

    def see_gradients(self, parameters: Iterable[Tensor], loss_scale: float) -> None:
        self._follows_backward = True
        self._parameters |= dict.fromkeys(parameters)
        self._left = {owner: owner.grad.detach() for owner in self._parameters if owner.grad is not None}
        self._copies = {owner: gradient.clone() for owner, gradient in self._left.items()}
        self._loss_scale = loss_scale

    @ours
    def _see_scaling(self, written: Any, factor: Any) -> None:
        clipping = self._clipping()
        if not _is_count(factor):
            before = self._copies_of(written)
            clipping.scalings.update(before.keys() - clipping.used)
            self._see_change(before)
        elif _is_one(factor):
            if isinstance(factor, Tensor) and factor.is_floating_point() and not clipping.has_idle_hand_clip:
                clipping.has_idle_hand_clip = bool(self._owners(written))
        elif clipping.changed_by_hand:  # a count that follows the clip changes its threshold
            clipping.scalings.update(
                clipping.changed_by_hand.intersection(self._owners(written)) - clipping.used
            )

    @ours
    def _see_clamp(self, before: Mapping[Tensor, Tensor]) -> None:
        changed = {
            owner: gradient
            for owner, gradient in before.items()
            if owner.grad is not None and not local(gradient).equal(local(owner.grad))
        }
        self._clipping().has_idle_hand_clip |= len(changed) < len(before)
        self._see_change(changed)

    def _see_change(self, before: Mapping[Tensor, Tensor]) -> None:
        clipping = self._clipping()
        used = clipping.used
        clipping.is_late |= not used.isdisjoint(before)
        for owner in before.keys() - used:
            clipping.changed_by_hand.add(owner)
            clipping.unclipped.setdefault(owner, before[owner])

    @ours
    def _copies_of(self, written: Any) -> dict[Tensor, Tensor]:
        return {
            owner: owner.grad.detach().clone() for owner in self._owners(written) if owner.grad is not None
        }

    def _owners(self, written: Any) -> list[Tensor]:
        """The tensors whose gradients lie in what is written."""
        spans = [_span(tensor) for tensor in ([written] if isinstance(written, Tensor) else written)]
        # An optimizer may hold master weights, or the shards of weights that were gathered in the pass.
        held = (
            tensor
            for optimizer in ARGUMENTS
            for group in vars(optimizer).get("param_groups", ())
            for tensor in group["params"]
        )
        starts = {
            owner: _span(owner.grad).start for owner in (*self._parameters, *held) if owner.grad is not None
        }
        # One write reaches several gradients if they are views of a flat buffer.
        return [owner for owner, start in starts.items() if any(start in span for span in spans)]

    def before_unseen_clip(self, gradients: Mapping[Tensor, Tensor], scale: float) -> dict[Tensor, Tensor]:
        """What these were before a clip that made new tensors, if there was one. They still have `scale`."""
        if not gradients.keys() <= self._left.keys():
            return {}
        # A tensor that was replaced has had every reduction and division before that.
        replaced = {owner: self._left[owner] for owner in gradients}
        if _were_clipped(replaced, gradients, self._num_passes):
            return replaced
        copies = {owner: self._copies[owner].float() * (scale / self._loss_scale) for owner in gradients}
        return copies if _were_clipped(copies, gradients, self._num_passes) else {}

    def common_factor(self, gradients: Mapping[Tensor, Tensor]) -> float | None:
        """Since the backward pass. None if they changed in another way, as in a reduction over ranks."""
        copies = {owner: copy for owner, copy in self._copies.items() if owner in gradients}
        before = {owner: local_norm(copy) / self._loss_scale for owner, copy in copies.items()}
        after = {owner: local_norm(gradients[owner]) for owner, norm in before.items() if norm}
        if not after:
            return None
        factor = math.hypot(*after.values()) / math.hypot(*before.values())
        is_common = all(
            math.isclose(norm, factor * before[owner], rel_tol=_rounding(copies[owner]))
            for owner, norm in after.items()
        )
        return factor if is_common else None


def _is_count(factor: Any) -> bool:
    """Whether it is a count of tokens, microbatches or ranks, a loss scale or a constant, or the inverse."""
    if isinstance(factor, list | tuple):
        return all(map(_is_count, factor))
    if isinstance(factor, Tensor):
        if local(factor).numel() != 1:
            return False
        if factor.itemsize == 2:  # with so few digits, a clip's factor can be whole by chance
            return local(factor).item() == 1
        factor = local(factor).item()
    if not isinstance(factor, numbers.Real) or not 0 < float(factor) < math.inf:
        return True
    return any(
        _is_whole(value * _num_ranks(), _FP32_ROUNDING) or _is_whole(value * 100, 1e-12)
        for value in (float(factor), 1 / float(factor))
    )


def _is_rounded_count(factor: float, num_passes: int) -> bool:
    """For one that was measured in 16 bits, where a clip's is often as near to a small whole number."""
    if not 0 < factor < 1 or factor * _MANY <= 1:
        return True
    counts = num_passes, _num_ranks(), num_passes * _num_ranks()
    return any(math.isclose(factor * count, 1, rel_tol=1e-2) for count in counts)


def _is_one(factor: Any) -> bool:
    if isinstance(factor, list | tuple):
        return all(map(_is_one, factor))
    return (local(factor).item() if isinstance(factor, Tensor) else factor) == 1


def _num_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def _is_whole(value: float, rounding: float) -> bool:
    return math.isclose(value, round(value), rel_tol=rounding)


def _were_clipped(before: Mapping[Tensor, Tensor], after: Mapping[Tensor, Tensor], num_passes: int) -> bool:
    """Whether each is a multiple or a clamp of what it was, and not all by counts."""
    is_clipped = False
    for owner, gradient in after.items():
        old, new = local(before[owner]).float(), local(gradient).float().to(before[owner].device)
        if old.shape != new.shape:
            return False
        if old.equal(new):
            continue
        factor, bound = local_norm(new) / (local_norm(old) or math.nan), new.abs().max()
        if local_norm(new - factor * old) <= _rounding(gradient) * local_norm(new):
            is_clipped |= not (
                _is_rounded_count(factor, num_passes) if gradient.itemsize == 2 else _is_count(factor)
            )
        elif old.clamp(-bound, bound).equal(new):
            is_clipped = True
        else:
            return False
    return is_clipped


def _rounding(gradient: Tensor) -> float:
    return 1e-2 if gradient.itemsize == 2 else 1e-5


def _span(tensor: Tensor) -> range:
    """Its addresses on this rank."""
    part = local(tensor)
    if type(part) is not Tensor or part.layout != torch.strided:
        return range(-1, -1)
    return range(part.data_ptr(), part.data_ptr() + part.nbytes)


def local(tensor: Tensor) -> Tensor:
    """The part that this rank holds."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def local_norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(local(tensor), dtype=torch.float64).item()
