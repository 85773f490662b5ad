"""Points megatron-core's CUDA device references at the CPU. No maths and no collective is replaced.

This patches torch in the whole process, so only CPU ranks that run Megatron call it.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, Self

import torch
from megatron.core.models.common.embeddings.yarn_rotary_pos_embedding import YarnRotaryEmbedding
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe import token_dispatcher

_FACTORIES = (
    *("tensor", "as_tensor", "zeros", "ones", "empty", "arange", "full", "rand", "randn", "randint"),
    *("empty_like", "zeros_like", "ones_like"),
)


@functools.cache
def redirect_cuda_to_cpu() -> None:
    _redirect_devices()
    _redirect_random_state()
    for name in ("Stream", "Event", "stream", "current_stream", "default_stream"):
        setattr(torch.cuda, name, _NoStream)
    torch.cuda.synchronize = lambda *_args, **_kwargs: None
    torch.cuda.is_current_stream_capturing = lambda: False
    # The latent attention drops `use_cpu_initialization`, so its YaRN would enter a CUDA device.
    yarn = YarnRotaryEmbedding
    yarn.__init__ = functools.partialmethod(yarn.__init__, use_cpu_initialization=True)
    _report_cuda_types_to_optimizers()
    # The MoE dispatcher needs its split sizes as numpy arrays, but `maybe_move_tensor_to_cpu` converts only
    # CUDA tensors.
    token_dispatcher.maybe_move_tensor_to_cpu = _already_on_cpu
    # Megatron's small fused functions would take longer to compile than the whole cell to run.
    torch.compiler.set_stance("force_eager")


def _redirect_devices() -> None:
    # This must return an int and not "cpu", because callers pass it to `torch.device("cuda", ...)`.
    torch.cuda.current_device = lambda: 0
    torch.Tensor.cuda = lambda tensor, *_args, **_kwargs: tensor
    # `with torch.device(...)` lists torch's factories at its first use. If that list had our wrappers, it
    # would not know the real ones, and `from_pretrained` would leave RoPE's frequencies uninitialised.
    with torch.device("meta"):
        torch.empty(0)
    for name in _FACTORIES:
        setattr(torch, name, _with_cpu_keyword(getattr(torch, name)))
    torch.Tensor.new_empty = _with_cpu_keyword(torch.Tensor.new_empty)
    move = _with_cpu_keyword(torch.Tensor.to)

    def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return move(tensor, *map(_as_cpu, args[:1]), *args[1:], **kwargs)

    torch.Tensor.to = to


def _with_cpu_keyword(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = _as_cpu(kwargs["device"])
        return function(*args, **kwargs)

    return redirected


def _as_cpu(device: Any) -> Any:
    names_cuda = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return "cpu" if names_cuda or type(device) is int else device


def _redirect_random_state() -> None:
    """Point the CUDA RNG functions at the CPU's generator, so that Megatron's RNG tracker works unchanged."""
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda *_args, **_kwargs: (
        torch.get_rng_state()
    )
    megatron_random._set_cuda_rng_state = lambda state, *_args, **_kwargs: torch.set_rng_state(state)


class _NoStream:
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


def _report_cuda_types_to_optimizers() -> None:
    """Make `Tensor.type()` return CUDA type names when it is called from `megatron.core.optimizer`.

    Those optimizers classify parameters by comparing `type()` with names such as "torch.cuda.FloatTensor".
    """
    real_type = torch.Tensor.type

    def type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        answer = real_type(tensor, *args, **kwargs)
        if not isinstance(answer, str):
            return answer
        is_optimizer = sys._getframe(1).f_globals["__name__"].startswith("megatron.core.optimizer")
        return answer.replace("torch.", "torch.cuda.") if is_optimizer else answer

    torch.Tensor.type = type_name


def _already_on_cpu(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return tensor.numpy() if as_numpy and isinstance(tensor, torch.Tensor) else tensor
