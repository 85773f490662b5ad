"""Judges torch's clips by value, by another norm or in parts, from the gradients before and after them."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from runners.judge.findings import Finding, broken
from runners.judge.reference.optimizer import clip_factor
from runners.judge.training.steps import CLIP_TOLERANCE, LOCAL_NORM, Step
from runners.observe import spill
from runners.observe.pieces import Kind, Piece
from runners.trace.reader import TracedStep
from runners.trace.update_record import Clip


def asked_clips(step: TracedStep) -> list[Clip]:
    """Each stage of a pipeline names its own parameters, and its n-th clip shares a norm with the others'."""
    clips = []
    for number in range(max(len(rank.other_clips) for rank in step.ranks)):
        same = [rank.other_clips[number] for rank in step.ranks if number < len(rank.other_clips)]
        clips.append(same[0].but(names=tuple(dict.fromkeys(name for clip in same for name in clip.names))))
    return clips


def compare_other_clips(step: Step, phase: str) -> Iterator[Finding]:
    clips, due = asked_clips(step.traced), dict(step.gradients)
    if step.is_clipped_by_hand:
        yield from _over_thresholds(step, clips, phase)
        return
    if not clips:
        yield from _changed_after_usual_clip(step, phase)
        return
    for clip in clips:
        names = [name for name in clip.names if name in due]
        size = norm_of([due[name] for name in names], clip.norm_type or math.inf, clip.outside_norm)
        step.clip_reaches.append(size / clip.threshold if clip.threshold else math.inf)
        change = partial(torch.clamp, min=-clip.threshold, max=clip.threshold)
        if clip.norm_type is not None:
            change = partial(torch.mul, other=clip_factor(clip.threshold, size))
        due |= {name: spill.elementwise(change, due[name]) for name in names}
    for name in due:
        got, size = step.received(name, due[name]), spill.exact_norm(due[name])
        if spill.each_part(torch.dist, got, due[name]).norm() > CLIP_TOLERANCE * size:
            clip = next((clip for clip in clips if name in clip.names), clips[0])
            fate = "never ran" if got.equal(step.gradients[name]) else "is wrong"
            what = (
                f"the optimizer got a gradient of norm {spill.exact_norm(got):.3g} in {phase}, not {size:.3g}"
            )
            cause = f", {LOCAL_NORM}" if clip.norm_type and differing_factors(step) else ""
            yield broken(
                name,
                f"the clip by {describe_norm(clip.norm_type)} at {clip.threshold:g} {fate}: {what}{cause}",
            )


def _over_thresholds(step: Step, clips: Sequence[Clip], phase: str) -> Iterator[Finding]:
    """Whatever the script does by hand, the clips that it asks torch for must hold too."""
    for clip in clips:
        received = [step.received(name) for name in clip.names if name in step.gradients]
        size = norm_of(received, clip.norm_type or math.inf)
        if size > (1 + CLIP_TOLERANCE) * clip.threshold:
            what = f"the clip by {describe_norm(clip.norm_type)} at {clip.threshold:g} never ran"
            yield broken("", f"{what}: the optimizer got a gradient that reaches {size:.3g} in {phase}")


def _changed_after_usual_clip(step: Step, phase: str) -> Iterator[Finding]:
    """Another class is run on what the optimizer got, so that must be the clipped gradient."""
    for name in filter(step.gradients.__contains__, step.recording.names(Kind.CLIPPED)):
        due = spill.elementwise(partial(torch.mul, other=step.clip_factor), step.gradients[name])
        got, size = step.received(name, due), spill.exact_norm(due)
        if spill.each_part(torch.dist, got, due).norm() > CLIP_TOLERANCE * size:
            what = f"the optimizer got a gradient of norm {spill.exact_norm(got):.3g} in {phase}"
            yield broken(name, f"its gradient changed after the clip: {what}, where the clip left {size:.3g}")


def describe_norm(norm_type: float | None) -> str:
    return "value" if norm_type is None else f"the {norm_type:g}-norm"


def norm_of(tensors: Sequence[Tensor], norm_type: float, outside: float = 0.0) -> float:
    of_rows = partial(torch.linalg.vector_norm, ord=norm_type, dtype=torch.float64)
    parts = [spill.each_part(of_rows, tensor) for tensor in tensors]
    return of_rows(torch.cat([*parts, torch.tensor([outside], dtype=torch.float64)])).item()


def multiple(before: Tensor, after: Tensor, tolerance: float) -> float | None:
    """The factor that makes one of the other, if there is one."""
    factor = spill.dot(after, before) / (spill.dot(before, before) or math.nan)
    rest = spill.each_part(lambda old, new: (new - factor * old.double()).norm(), before, after).norm().item()
    return factor if rest <= tolerance * spill.exact_norm(after) else None


def differing_factors(step: Step, tolerance: float = CLIP_TOLERANCE) -> dict[int, float]:
    """Two ranks, each with the factor by which it clipped, where they should have had the same."""
    by_rank: dict[int, dict[str, float]] = {}
    for name in step.gradients:
        pairs = zip(step.recording.pieces(Kind.GRAD, name), step.received_pieces(name), strict=True)
        for (rank, before), (_, after) in pairs:
            if not _held(before).any():
                continue
            if (factor := multiple(_held(before), _held(after), tolerance)) is None:
                return {}
            by_rank.setdefault(rank, {})[name] = factor

    def differ(factors: Sequence[float]) -> bool:
        return not math.isclose(min(factors), max(factors), rel_tol=tolerance)

    # A pipeline's stages share no parameter, so all of each rank's are compared if it has one factor.
    compared = [{rank: own[name] for rank, own in by_rank.items() if name in own} for name in step.gradients]
    if not any(differ(list(own.values())) for own in by_rank.values()):
        compared.append({rank: max(own.values()) for rank, own in by_rank.items()})
    for factors in compared:
        if factors and differ(list(factors.values())):
            ends = min(factors, key=factors.__getitem__), max(factors, key=factors.__getitem__)
            return {rank: factors[rank] for rank in sorted(ends)}
    return {}


def _held(piece: Piece) -> Tensor:
    return piece.tensor if piece.held is None else piece.tensor[piece.held]
