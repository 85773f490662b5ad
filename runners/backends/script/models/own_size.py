"""Stops a command that builds a model of its own which is too large to judge, before it fills the memory."""

import sys
import traceback
from typing import Any
from weakref import WeakValueDictionary

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle

from runners.backends.script.wrapping import ours
from runners.errors import UsageError

MAX_PARAMETERS = 200_000_000


def refuse_large_models() -> RemovableHandle:
    """A layer registers its weight before it draws the values, so those pages are still untouched."""
    held: WeakValueDictionary[tuple[int, str], nn.Parameter] = WeakValueDictionary()

    @ours
    def count(module: nn.Module, name: str, parameter: Any) -> None:
        if not _builders():  # a wrapper or a loader puts one in the place of another
            return
        held[id(module), name] = parameter
        sizes = {id(one): one.numel() for one in held.values() if one.is_meta == parameter.is_meta}
        if sum(sizes.values()) > MAX_PARAMETERS:
            raise UsageError(
                f"The command builds its own model, {_builders()[-1]}, with over {MAX_PARAMETERS:,} "
                "parameters, which is too large to judge. Give it fewer layers and a smaller width."
            )

    return register_module_parameter_registration_hook(count)


def _builders() -> list[str]:
    """The classes of the modules that are being built, from the inside out. Wrappers are left out."""
    frames = [
        frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "__init__"
    ]
    built = [type(one) for frame in frames if isinstance(one := frame.f_locals.get("self"), nn.Module)]
    return [
        kind.__name__ for kind in built if not kind.__module__.startswith(("torch.distributed", "deepspeed"))
    ]
