"""Answers for the parts of torch.cuda that the engines call. A CPU has no streams, so those do nothing."""

import functools
import os
from types import SimpleNamespace

import torch

_current = 0


class _Inert:
    """A stream, an event or a context manager."""

    def __init__(self, *_args, **_kwargs):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_error):
        pass

    def _proceed(self, *_args, **_kwargs):
        return self

    record = record_event = synchronize = wait = wait_event = wait_stream = query = _proceed

    def is_capturing(self):
        return False

    def elapsed_time(self, _other):
        return 1.0


def _device_count():
    # Whole numbers only, as the ZeRO of some DeepSpeed releases reads them.
    return len([int(entry) for entry in os.environ["CUDA_VISIBLE_DEVICES"].split(",")])


def _set_device(device):
    global _current
    _current = device if isinstance(device, int) else torch.device(device).index
    if _current >= _device_count():
        raise RuntimeError(f"CUDA error: invalid device ordinal {_current}")


def _on_the_cpu(function):
    """For a function that takes a device type. CPU tensors follow only the CPU's autocast."""

    def redirected(*args, **kwargs):
        if kwargs.get("device_type") == "cuda":
            kwargs["device_type"] = "cpu"
        return function(*("cpu" if isinstance(arg, str) and arg == "cuda" else arg for arg in args), **kwargs)

    return redirected


def _share_the_cpus_autocast():
    torch.autocast.__init__ = _on_the_cpu(torch.autocast.__init__)
    is_enabled, get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    torch.is_autocast_enabled = _on_the_cpu(lambda device_type="cpu": is_enabled(device_type))
    torch.get_autocast_dtype = _on_the_cpu(get_dtype)


def _answer(value):
    return lambda *_args, **_kwargs: value


@functools.cache
def install():
    answers = {
        **dict.fromkeys(["init", "_lazy_init", "synchronize", "empty_cache", "reset_peak_memory_stats"]),
        **dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated"], 0),
        "max_memory_reserved": 0,
        "is_available": True,
        "get_device_name": "Pretend GPU",
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(major=9, minor=0, total_memory=80 << 30),
        "memory_stats": {},
    }
    for name, value in answers.items():
        setattr(torch.cuda, name, _answer(value))
    for name in ("Stream", "Event", "stream", "current_stream", "default_stream", "device"):
        setattr(torch.cuda, name, _Inert)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _answer(0)
    torch.cuda.device_count, torch.cuda.set_device = _device_count, _set_device
    torch.cuda.current_device = lambda: _current
    torch.cuda.manual_seed = torch.cuda.manual_seed_all = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda *_args, **_kwargs: (
        torch.get_rng_state()
    )
    torch.cuda._lazy_call = torch.cuda.random._lazy_call = _answer(None)
    torch.Tensor.record_stream = _answer(None)
    torch.Tensor.pin_memory = lambda tensor, *_args, **_kwargs: tensor
    torch.cuda.set_rng_state = torch.cuda.random.set_rng_state = lambda state, *_args, **_kwargs: (
        torch.set_rng_state(state)
    )
    torch.accelerator.current_accelerator = _answer(torch.device("cuda"))
    torch.accelerator.is_available = _answer(True)
    torch.accelerator.device_count, torch.accelerator.set_device_index = _device_count, _set_device
    torch.accelerator.current_device_index = torch.cuda.current_device
    torch.accelerator.current_stream = _Inert
    torch.accelerator.synchronize = torch.accelerator.empty_cache = _answer(None)
    torch._C._get_accelerator = _answer(torch.device("cuda"))
    torch.compiler.set_stance("force_eager")
    _share_the_cpus_autocast()
