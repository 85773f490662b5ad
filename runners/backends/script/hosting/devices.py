"""Lets a script that was written for GPUs under torchrun use the cell's ranks."""

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import transformers.training_args
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from torch.distributed import device_mesh, distributed_c10d

from runners.backends.script.hosting.variables import set_as_torchrun
from runners.backends.script.wrapping import around


def join_when_asked(join: Callable[[Callable[..., None], str], None]) -> None:
    """The script's own call joins the ranks, on the cell's transport and with no port open to the network."""

    @around("init_process_group", dist, distributed_c10d, device_mesh)
    def join_our_way(
        original: Callable[..., None], backend: str | None = None, *_rest: Any, **_options: Any
    ) -> None:
        set_as_torchrun()  # a plain process that asks for a group becomes a job of one rank
        join(original, backend or "")


def treat_cpus_as_devices() -> None:
    """Without this, accelerate runs each CPU rank as if it were alone, and ignores DeepSpeed and FSDP."""

    @around("_prepare_backend", PartialState)
    def take_cpus_for_ranks(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        backend, kind = original(*arguments, **options)
        is_a_rank = kind == DistributedType.NO and "LOCAL_RANK" in os.environ
        return ("gloo", DistributedType.MULTI_CPU) if is_a_rank else (backend, kind)

    @around("__init__", AcceleratorState)
    def keep_fsdp(original: Callable[..., None], state: Any, *arguments: Any, **options: Any) -> None:
        original(state, *arguments, **options)
        plugin = options.get("fsdp_plugin")
        if plugin and state.distributed_type == DistributedType.MULTI_CPU:
            if state.mixed_precision != "no":
                plugin.set_mixed_precision(state.mixed_precision)
            state.fsdp_plugin = plugin
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP

    for module in (transformers.training_args, transformers.utils):  # frameworks ask the second
        module.is_torch_bf16_gpu_available = lambda: True
    os.environ.setdefault("ACCELERATE_TORCH_DEVICE", "cpu")
