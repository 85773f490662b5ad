"""Points torch's CUDA device references at the CPU. No maths and no collective is replaced.

This patches torch in the whole process, so only CPU ranks whose code names CUDA call it.
"""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch.jit import _builtins

_FACTORIES = (
    *("tensor", "as_tensor", "zeros", "ones", "empty", "arange", "full", "rand", "randn", "randint"),
    *("empty_like", "zeros_like", "ones_like"),
)


@functools.cache
def redirect_torch_cuda() -> None:
    _redirect_devices()
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda *_args, **_kwargs: (
        torch.get_rng_state()
    )
    for name in ("Stream", "Event", "stream", "current_stream", "default_stream"):
        setattr(torch.cuda, name, NoStream)
    torch.cuda.synchronize = lambda *_args, **_kwargs: None
    torch.cuda.is_current_stream_capturing = lambda: False


def _redirect_devices() -> None:
    # This must return an int and not "cpu", because callers pass it to `torch.device("cuda", ...)`.
    torch.cuda.current_device = lambda: 0
    torch.Tensor.cuda = lambda tensor, *_args, **_kwargs: tensor
    # `with torch.device(...)` lists torch's factories at its first use. If that list had our wrappers, it
    # would not know the real ones, and `from_pretrained` would leave RoPE's frequencies uninitialised.
    with torch.device("meta"):
        torch.empty(0)
    for name in _FACTORIES:
        setattr(torch, name, with_cpu_keyword(getattr(torch, name)))
    torch.Tensor.new_empty = with_cpu_keyword(torch.Tensor.new_empty)
    move = with_cpu_keyword(torch.Tensor.to)

    def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return move(tensor, *map(as_cpu, args[:1]), *args[1:], **kwargs)

    torch.Tensor.to = to


def with_cpu_keyword(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = as_cpu(kwargs["device"])
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return function(*args, **kwargs)

    keep_scriptable(function, redirected)
    return redirected


def keep_scriptable(function: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    """TorchScript knows torch's functions by identity, and `import torch.distributed.optim` compiles some."""
    if operator := _builtins._find_builtin(function):
        _builtins._register_builtin(wrapper, operator)


def as_cpu(device: Any) -> Any:
    names_cuda = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return "cpu" if names_cuda or type(device) is int else device


class NoStream:
    """A no-op stand-in for CUDA streams and events. CPU work is synchronous, so there is nothing to await."""

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        pass

    def _proceed(self, *_args: Any, **_kwargs: Any) -> Self:
        return self

    record = record_event = synchronize = wait = wait_event = wait_stream = _proceed

    def query(self) -> bool:
        return True

    def elapsed_time(self, _end: Self) -> float:
        return 1.0  # scripts divide by it
