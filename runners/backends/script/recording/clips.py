"""Describes the calls of torch's clips in one step, unless they amount to the usual one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from runners.backends.script.steps.stepping import ClipCall, Clipping
from runners.trace.update_record import Clip


def other_clips(clipping: Clipping, names: Mapping[Tensor, Sequence[str]]) -> list[Clip]:
    """A clip that was asked for in an earlier step, and not in this one, is still due."""
    parameters = clipping.stepped | {parameter: parameter for parameter in names}
    with_gradient = {name for parameter in clipping.stepped.values() for name in names[parameter]}
    clips = []
    for call in _joined(clipping.calls or clipping.earlier_calls):
        members = [name for owner in call.owners if owner in parameters for name in names[parameters[owner]]]
        if with_gradient.isdisjoint(members):
            continue
        others = [clipping.unclipped.get(owner) for owner in call.owners if owner not in parameters]
        outside = _norm([gradient for gradient in others if gradient is not None], call.norm_type)
        clips.append(
            Clip(names=members, threshold=call.threshold, norm_type=call.norm_type, outside_norm=outside)
        )
    has_unrecorded_calls = len(clips) < len(_joined(clipping.calls))
    is_usual = all(
        clip.norm_type == 2 and not clip.outside_norm and with_gradient <= {*clip.names} for clip in clips
    )
    if clips and is_usual and not (has_unrecorded_calls or clipping.is_by_hand):
        return []
    return clips


def _joined(calls: Sequence[ClipCall]) -> list[ClipCall]:
    """Calls that share one norm are one clip, as where the parameters lie on several meshes."""
    joined: list[ClipCall] = []
    for call in calls:
        if joined and _settings(joined[-1]) == _settings(call):
            joined[-1] = replace(call, owners=list(dict.fromkeys([*joined[-1].owners, *call.owners])))
        else:
            joined.append(call)
    return joined


def _settings(call: ClipCall) -> tuple[float | None, ...]:
    return call.threshold, call.norm_type, call.norm


def _norm(gradients: Sequence[Tensor], norm_type: float | None) -> float:
    """The script has just taken the same norm, so all ranks come here together."""
    if not gradients or norm_type is None:
        return 0.0
    norms = [torch.linalg.vector_norm(gradient.float(), norm_type) for gradient in gradients]
    whole = [(norm.full_tensor() if isinstance(norm, DTensor) else norm).item() for norm in norms]
    return torch.linalg.vector_norm(torch.tensor(whole, dtype=torch.float64), norm_type).item()
