"""Finds a model of any class in a script: it is the first module that is given token ids to train on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from runners.backends.script.wrapping import ours
from runners.models.own.calls import has_tokens

_WRAPPING = (
    "torch.nn.parallel",
    "torch._dynamo",
    "torch.distributed",
    "deepspeed",
    "lightning",
    "pytorch_lightning",
)


def find_root(on_root: Callable[[nn.Module, nn.Module], None]) -> Callable[[], None]:
    """`on_root` gets the model and its outermost wrapper, just before its call. Returns a way to stop."""
    original = nn.Module.__call__

    def stop() -> None:
        nn.Module.__call__ = original

    @torch.compiler.disable
    @ours
    def see(module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        # A model on the meta device is called only to count its operations.
        trains = torch.is_grad_enabled() and any(
            one.requires_grad and not one.is_meta for one in module.parameters()
        )
        if trains and has_tokens(arguments, options):
            stop()
            on_root(without_wrappers(module), module)

    # torch's global hooks are not given a call's keyword arguments.
    def call(module: nn.Module, *arguments: Any, **options: Any) -> Any:
        see(module, arguments, options)
        return original(module, *arguments, **options)

    nn.Module.__call__ = call
    return stop


def without_wrappers(module: nn.Module) -> nn.Module:
    """A wrapper, such as DDP's or Lightning's, has one module with parameters, and none beside it."""
    bases = [kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule)]
    if not any(kind.__module__.startswith(_WRAPPING) for kind in bases):
        return module
    holders = [child for child in module.children() if next(child.parameters(), None) is not None]
    inner = {without_wrappers(child) for child in holders}
    if len(inner) != 1 or next(module.parameters(recurse=False), None) is not None:
        return module
    return inner.pop()
