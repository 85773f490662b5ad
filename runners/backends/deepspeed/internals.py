"""Every use of a name that DeepSpeed keeps private, each with its reason."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import deepspeed
import deepspeed.runtime.engine
import torch
from torch import Tensor, nn

from runners.observe.pieces import flat_mask


def allow_cpu(device_type: str) -> None:
    if device_type == "cpu":
        # `deepspeed.comm.torch.build_shm_op` would spend a minute compiling a shared-memory all-reduce. The
        # dict is replaced, not edited, because reading `__compatible_ops__` already runs the compiler.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        # DeepSpeed refuses fp16 unless `is_fp16_supported` finds oneDNN support for it on this CPU. fp16 is
        # still correct without that support, only slower.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True


def relink_round_robin(engine: Any) -> None:
    """Make `safe_get_full_grad` and its kin follow the order of ZeRO's buffers under round robin.

    `_link_all_hp_params` assumes the model's order, so they would return parts of other parameters. Training
    does not use these links.
    """
    optimizer = engine.optimizer
    if not getattr(optimizer, "round_robin_gradients", False):
        return
    link = optimizer._link_all_hp_params

    def link_in_order() -> None:
        with patch.object(optimizer, "bit16_groups", optimizer.round_robin_bit16_groups):
            link()

    optimizer._link_all_hp_params = link_in_order  # a load calls it again
    link_in_order()


def link_loaded_state(engine: Any) -> None:
    """Make `safe_get_full_optimizer_state` work after a load. DeepSpeed links the state at the next step."""
    if link := getattr(engine.optimizer, "_lazy_init_hp_params_optimizer_state", None):
        link()


def around_each_update(engine: Any, callback: Callable[[Callable[[], None]], None]) -> None:
    """Call `callback` in place of each optimizer step, with a function that takes the step.

    The start of `_take_model_step` is the only point at which, in every mode, the gradients are already
    reduced and not yet clipped.
    """
    take_step = engine._take_model_step
    engine._take_model_step = lambda *args, **kwargs: callback(lambda: take_step(*args, **kwargs))


def watch_parameter_groups() -> dict[Any, list[list[nn.Parameter]]]:
    """For each engine that is built from now on, the parameters in each group of its optimizer.

    They show only when `_do_optimizer_sanity_check` gets the optimizer. ZeRO then swaps in flat partitions.
    """
    found = {}
    check = deepspeed.DeepSpeedEngine._do_optimizer_sanity_check

    def observed(engine: Any, optimizer: Any) -> Any:
        found[engine] = [list(group["params"]) for group in optimizer.param_groups]
        return check(engine, optimizer)

    deepspeed.DeepSpeedEngine._do_optimizer_sanity_check = observed
    return found


def watch_fp32_norm(callback: Callable[[Tensor], None]) -> None:
    """Pass the gradient norm that `clip_grad_norm_` computes to `callback`.

    In fp32 without ZeRO, `clip_fp32_gradients` discards that norm, so `get_global_grad_norm` returns None.
    """
    clip = deepspeed.runtime.engine.clip_grad_norm_

    def observed(*args: Any, **kwargs: Any) -> Tensor:
        norm = clip(*args, **kwargs)
        callback(norm)
        return norm

    deepspeed.runtime.engine.clip_grad_norm_ = observed


def unpartitioned_masters(engine: Any) -> dict[nn.Parameter, Tensor]:
    """Map each parameter to its fp32 master copy, in 16-bit training without ZeRO.

    `FP16_Optimizer` and `FP16_UnfusedOptimizer` have no accessor for these, so their attributes are read.
    """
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


def loss_scale(engine: Any) -> float:
    """The fp16 optimizers have no common accessor. Some keep the scale in `loss_scale_config`."""
    return getattr(engine.optimizer, "loss_scale_config", engine.optimizer).cur_scale


def keeps_scaled_norm(engine: Any) -> bool:
    """ZeRO's optimizers and the fused one divide the norm that they store by the loss scale."""
    return type(engine.optimizer).__name__ == "FP16_UnfusedOptimizer"


def is_stage3(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "ds_id")


def gathered_shape(parameter: nn.Parameter) -> tuple[int, ...]:
    """Between uses, ZeRO stage 3 leaves a parameter empty and keeps its shape in `ds_shape`."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def owned_elements(parameter: nn.Parameter, like: Tensor) -> Tensor | None:
    """A mask of the elements that ZeRO assigned to this rank, or None if the parameter is not partitioned.

    The public accessors, such as `safe_get_full_grad`, return the gathered tensor and not who owns what.
    """
    if is_stage3(parameter):
        start = _stage3_start(parameter)
        return flat_mask(like, start, start + parameter.ds_tensor.numel())
    if not hasattr(parameter, "_hp_mapping"):
        return None
    if parameter._hp_mapping is None:
        return flat_mask(like, 0, 0)
    fragment = parameter._hp_mapping.lp_fragment_address
    return flat_mask(like, fragment.start, fragment.start + fragment.numel)


def stage3_weight(parameter: nn.Parameter) -> Tensor:
    """A tensor of the parameter's full shape that holds this rank's ZeRO-3 partition, and zeros elsewhere."""
    whole = parameter.ds_tensor.new_zeros(parameter.ds_numel)
    mine = whole[_stage3_start(parameter) :][: parameter.ds_tensor.numel()]
    mine.copy_(parameter.ds_tensor[: len(mine)])
    return whole.view(parameter.ds_shape)


def _stage3_start(parameter: nn.Parameter) -> int:
    return torch.distributed.get_rank(parameter.ds_process_group) * parameter.ds_tensor.numel()
