"""Every use of a name that DeepSpeed keeps private, each with its reason."""

from collections.abc import Callable
from typing import Any

import deepspeed
import deepspeed.runtime.engine
import torch
from torch import Tensor, nn

from runners.observe.pieces import flat_mask


def attach_to_process_group(device: torch.device) -> None:
    if device.type == "cpu":
        # Else it compiles a shared-memory all-reduce for a minute. Even reading the attribute compiles.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        # It asks whether fp16 is fast on this CPU. Here it need only be right.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed(torch.distributed.get_backend())


def before_each_update(engine: Any, callback: Callable[[], None]) -> None:
    """The one point where every mode has reduced its gradients and none has clipped them."""
    take_step = engine._take_model_step

    def observed(*args: Any, **kwargs: Any) -> None:
        callback()
        take_step(*args, **kwargs)

    engine._take_model_step = observed


def watch_fp32_norm(callback: Callable[[Tensor], None]) -> None:
    """In fp32 without ZeRO, the engine clips by a norm that it does not keep."""
    clip = deepspeed.runtime.engine.clip_grad_norm_

    def observed(*args: Any, **kwargs: Any) -> Tensor:
        callback(norm := clip(*args, **kwargs))
        return norm

    deepspeed.runtime.engine.clip_grad_norm_ = observed


def unpartitioned_masters(engine: Any) -> dict[nn.Parameter, Tensor]:
    """The 16-bit optimizers without ZeRO have no accessor for their fp32 copies."""
    optimizer = engine.optimizer
    if hasattr(optimizer, "fp32_groups_flat"):
        sizes = [[p.numel() for p in group] for group in optimizer.fp16_groups]
        groups = [flat.split(size) for flat, size in zip(optimizer.fp32_groups_flat, sizes, strict=True)]
    elif not (groups := getattr(optimizer, "fp32_groups", [])):
        return {}
    return {
        parameter: master.view(parameter.shape)
        for parameters, masters in zip(optimizer.fp16_groups, groups, strict=True)
        for parameter, master in zip(parameters, masters, strict=True)
    }


def owned_elements(parameter: nn.Parameter, like: Tensor) -> Tensor | None:
    """Which elements ZeRO gave to this rank. The public accessors return only the gathered whole."""
    if hasattr(parameter, "ds_id"):
        start = _stage3_start(parameter)
        return flat_mask(like, start, start + parameter.ds_tensor.numel())
    if not hasattr(parameter, "_hp_mapping"):
        return None
    if parameter._hp_mapping is None:
        return flat_mask(like, 0, 0)
    fragment = parameter._hp_mapping.lp_fragment_address
    return flat_mask(like, fragment.start, fragment.start + fragment.numel)


def stage3_weight(parameter: nn.Parameter) -> Tensor:
    """This rank's partition, set in a tensor of the full shape."""
    whole = parameter.ds_tensor.new_zeros(parameter.ds_numel)
    mine = whole[_stage3_start(parameter) :][: parameter.ds_tensor.numel()]
    mine.copy_(parameter.ds_tensor[: len(mine)])
    return whole.view(parameter.ds_shape)


def _stage3_start(parameter: nn.Parameter) -> int:
    return torch.distributed.get_rank(parameter.ds_process_group) * parameter.ds_tensor.numel()
