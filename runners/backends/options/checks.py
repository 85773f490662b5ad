"""What the checks of every engine's options share: the errors, and a watch on which options get read."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from runners.backends.protocol import Setup
from runners.backends.rules.idle import Rule, idle_among
from runners.declared.phases import DECODE, FORWARD
from runners.errors import UsageError

# These read every field of a config, to copy, print or validate it.
_BOOKKEEPING_MODULES = ("dataclasses", "copy", "huggingface_hub.", "transformers.generation.")
_BOOKKEEPING_FUNCTIONS = ("__post_init__", "__repr__", "__eq__", "validate")


def refuse_idle(options: Mapping[str, Any], rules: list[Rule]) -> None:
    for name, reason in idle_among(options, rules).items():
        raise no_effect(name, reason)


def no_effect(name: str, reason: str) -> UsageError:
    return UsageError(
        f"The option {name} has no effect in this cell: {reason}. Remove it, or run a cell that uses it."
    )


def contradiction(name: str, value: Any, setting: str, chosen: str) -> UsageError:
    return UsageError(
        f"The option {name}: {value} contradicts {setting}={chosen}. Remove it, and choose with {setting}=."
    )


def wrong_type(name: str, value: Any, wanted: str) -> UsageError:
    return UsageError(f"The option {name} takes {wanted}, not {value!r}.")


def require_type_of(usual: Any, name: str, value: Any) -> None:
    """Refuse a value of another kind than the option's usual one. Any text would count as true."""
    if value is None:
        return
    if isinstance(usual, bool) and value not in (True, False):
        raise wrong_type(name, value, "true or false")
    if type(usual) in (int, float) and isinstance(value, str | bool | dict):
        raise wrong_type(name, value, "a number")
    if isinstance(usual, dict) and not isinstance(value, dict):
        raise wrong_type(name, value, "keys and values")


def note_unwitnessed(setup: Setup, names: Iterable[str], reason: str) -> None:
    if listed := ", ".join(sorted(names)):
        setup.notes.note(f"Not witnessed on {setup.cell.backend.in_notes}, since {reason}: {listed}.")


def await_reads(setup: Setup, names: Iterable[str], reader: str) -> None:
    """Make the cell an `error` if one of these options is still unread on every rank when the ranks end."""
    if not (setup.trains or setup.cell.recorded.keys() & {FORWARD, DECODE}):
        note_unwitnessed(setup, names, "no check of the cell runs the model")
        return
    for name in names:
        setup.notes.awaited_options[name] = str(no_effect(name, f"{reader} never read it"))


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
    module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
    return module.startswith(_BOOKKEEPING_MODULES) or function.startswith(_BOOKKEEPING_FUNCTIONS)
