"""Records which fields of an engine's config get read."""

import sys
from collections.abc import Iterable
from typing import Any

import torch

from runners.backends.options.refusals import no_effect
from runners.backends.protocol import Setup
from runners.declared.phases import FORWARD

# These read every field of a config, to copy, print or validate it.
_BOOKKEEPING_MODULES = ("dataclasses", "copy", "huggingface_hub.", "transformers.generation.")
_BOOKKEEPING_FUNCTIONS = ("__post_init__", "__repr__", "__eq__", "validate")


def watch_options(setup: Setup) -> None:
    """Expect a class with no spec to look at its options. A spec may have read them during planning."""
    backend = setup.cell.backend
    if backend.options and not backend.spec and (setup.trains or FORWARD in setup.cell.recorded):
        error = no_effect(next(iter(backend.options)), f"{backend.target} never read setup.options")
        setup.notes.awaited_options["options"] = str(error)
        watch_fields(setup, type(backend), ["options"])


def watch_fields(setup: Setup, config_class: type, names: Iterable[str]) -> None:
    """Record each of these fields when it is read from any instance, since engines copy their configs."""
    for name in names:
        setattr(config_class, name, _watched_field(config_class, name, setup.notes.read_options))


def _watched_field(config_class: type, name: str, read: set[str]) -> property:
    # A property for each field, since `torch.compile` cannot trace a replaced `__getattribute__`.
    before: Any = getattr(config_class, name, None)
    is_property = isinstance(before, property)

    def get(config: Any) -> Any:
        if name not in read and (torch.compiler.is_compiling() or not _is_bookkeeping(sys._getframe(1))):
            read.add(name)
        return before.fget(config) if is_property else config.__dict__.get(name, before)

    def put(config: Any, value: Any) -> None:
        config.__dict__[name] = value

    return property(get, before.fset if is_property else put)


def _is_bookkeeping(frame: Any) -> bool:
    while frame.f_code.co_name == "__getattribute__":  # transformers' configs have their own
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    return module.startswith(_BOOKKEEPING_MODULES) or frame.f_code.co_name.startswith(_BOOKKEEPING_FUNCTIONS)
