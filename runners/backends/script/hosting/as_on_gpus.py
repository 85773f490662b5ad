"""Lets a script that calls CUDA by name run on CPU ranks. It redirects devices, and replaces no maths."""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.utils._device import DeviceContext

from runners.backends.hooks.cuda_on_cpu import NoStream, as_cpu, redirect_torch_cuda, with_cpu_keyword
from runners.backends.script.wrapping import around
from runners.base.pickles import is_users_own

_MEMORY = 80 << 30
# An A100's, so that a script takes the path that it has for bf16.
_PROPERTIES = SimpleNamespace(
    name="CPU", major=8, minor=0, total_memory=_MEMORY, multi_processor_count=108, uuid="CPU"
)
_MORE_FACTORIES = (
    *("eye", "linspace", "logspace", "randperm", "tril_indices", "triu_indices", "empty_strided", "asarray"),
    *("full_like", "rand_like", "randn_like", "randint_like"),
)
_IDLE = ("set_device", "init", "ipc_collect", "reset_peak_memory_stats", "reset_accumulated_memory_stats")
_MORE_IDLE = ("reset_max_memory_allocated", "set_per_process_memory_fraction", "set_stream")
# A checkout of one of these is no code of the user's, and would reach for its kernels.
_LIBRARIES = (
    *("accelerate", "axolotl", "deepspeed", "litgpt", "llamafactory", "megatron", "peft", "swift"),
    *("torchtitan", "transformers", "trl", "verl"),
)


@functools.cache
def treat_cpus_as_gpus(num_ranks: int) -> None:
    redirect_torch_cuda()
    _redirect_tensors()
    _redirect_precision()
    _redirect_distributed()
    _answer_as_a_gpu(num_ranks)


def is_redirected() -> bool:
    return bool(treat_cpus_as_gpus.cache_info().currsize)


def _redirect_tensors() -> None:
    for name in _MORE_FACTORIES:
        setattr(torch, name, with_cpu_keyword(getattr(torch, name)))
    for name in ("new_zeros", "new_ones", "new_full", "new_tensor"):
        setattr(torch.Tensor, name, with_cpu_keyword(getattr(torch.Tensor, name)))
    for kind in ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Byte", "Bool"):
        setattr(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))
    torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor.clone()
    torch.Tensor.record_stream = _answering(None)
    torch.Generator = _CpuGenerator
    torch.cuda.set_rng_state = torch.cuda.random.set_rng_state = lambda new_state, *_, **__: (
        torch.set_rng_state(new_state)
    )
    _redirect_argument(torch.nn.Module, "to", 1, "device")
    _redirect_argument(DeviceContext, "__init__", 1, "device")  # `with torch.device("cuda")`, and the default
    _redirect_argument(torch, "load", 1, "map_location")
    _redirect_argument(safetensors.torch, "load_file", 1, "device")


def _redirect_precision() -> None:
    """torch would turn each of these off, and the run would be in fp32."""

    @around("__init__", torch.autocast)
    def autocast_on_cpu(
        original: Callable[..., None],
        context: Any,
        device_type: str,
        dtype: Any = None,
        *rest: Any,
        **more: Any,
    ) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        original(context, device_type, dtype, *rest, **more)

    _redirect_argument(torch.amp.GradScaler, "__init__", 1, "device")
    for name in ("custom_fwd", "custom_bwd"):
        _redirect_argument(torch.amp, name, 1, "device_type")


def _redirect_distributed() -> None:
    _redirect_argument(DeviceMesh, "__init__", 1, "device_type")
    _redirect_argument(FullyShardedDataParallel, "__init__", 10, "device_id")
    _redirect_argument(
        torch.nn.parallel.DistributedDataParallel, "__init__", 2, "device_ids", _answering(None)
    )
    _redirect_argument(
        torch.nn.parallel.DistributedDataParallel, "__init__", 3, "output_device", _answering(None)
    )
    for owner in (dist, distributed_c10d):
        _redirect_argument(owner, "barrier", 2, "device_ids", _answering(None))
        _redirect_argument(owner, "new_group", 2, "backend", lambda name: name and "gloo")
        _redirect_argument(owner, "new_group", 3, "pg_options", _answering(None))
        _redirect_argument(owner, "new_group", 6, "device_id", _answering(None))

    # gloo has no PREMUL_SUM. FSDP2 has its own way round that, and no public setting for all modules.
    @around("_get_gradient_divide_factors", _fsdp_collectives)
    def sum_then_divide(
        original: Callable[..., Any],
        group: Any,
        replicas: Any,
        dtype: torch.dtype,
        device_type: str = "",
        factor: float | None = None,
        force_sum_reduction_for_comms: bool = False,
    ) -> Any:
        would_multiply = group is not None and group.size() > 1 and factor not in (None, group.size())
        return original(
            group, replicas, dtype, device_type, factor, force_sum_reduction_for_comms or would_multiply
        )


def _answer_as_a_gpu(num_ranks: int) -> None:
    answers = {
        **dict.fromkeys(_IDLE + _MORE_IDLE),
        "device_count": num_ranks,
        "get_device_properties": _PROPERTIES,
        "get_device_name": _PROPERTIES.name,
        "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
        "is_bf16_supported": True,
        "mem_get_info": (_MEMORY, _MEMORY),
        "memory_stats": defaultdict(int),
        "memory_summary": "",
        "utilization": 0,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _answering(answer))
    torch.cuda.device = NoStream
    torch.accelerator.set_device_index = _answering(None)
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, _answering(None))
    torch.cuda.is_available = dist.is_nccl_available = _is_asked_by_the_user


def _is_asked_by_the_user() -> bool:
    """A script insists on a GPU, while a library that heard of one would load its kernels."""
    caller = sys._getframe(1).f_globals
    return caller.get("__name__", "").partition(".")[0] not in _LIBRARIES and is_users_own(caller)


def _answering(answer: Any) -> Callable[..., Any]:
    return lambda *_arguments, **_options: answer


def _redirect_argument(
    owner: Any, function: str, place: int, name: str, change: Callable[[Any], Any] = as_cpu
) -> None:
    """The argument may be given at its place, or by its name."""

    @around(function, owner)
    def redirect(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if name in options:
            options[name] = change(options[name])
        elif len(arguments) > place:
            arguments = (*arguments[:place], change(arguments[place]), *arguments[place + 1 :])
        return original(*arguments, **options)


class _StandsForGenerator(type):
    def __call__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(as_cpu(device))

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)


class _CpuGenerator(metaclass=_StandsForGenerator):
    """Makes real generators, and still serves in `isinstance`."""
