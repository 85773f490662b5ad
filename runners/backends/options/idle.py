"""What becomes of an idle option, which is one that has no effect in its cell.

That depends on where the option came from:

    a backend file's `options`   the cell is an `error`
    an `options_file`            a note lists it, since the file serves many cells
    a row of `vary`              the cell is `unsupported`, by `BackendSpec.idle_options`, and has no ranks

An option is idle if one of its engine's rules says so, or if no rank reads it.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from runners.backends.options.refusals import no_effect
from runners.backends.protocol import Setup
from runners.backends.rules.idle import Rule, why_idle
from runners.declared.phases import DECODE, FORWARD
from runners.notes import not_witnessed
from runners.options_file import by_reason

# These read every field of a config, to copy, print or validate it.
_BOOKKEEPING_MODULES = ("dataclasses", "copy", "huggingface_hub.", "transformers.generation.")
_BOOKKEEPING_FUNCTIONS = ("__post_init__", "__repr__", "__eq__", "validate")


def file_spellings(setup: Setup) -> dict[str, str]:
    """The options that came from the `options_file`, each with the name that it has there."""
    file = setup.cell.backend.options_file
    return file.reading.spellings if file else {}


def apply_idle_rules(
    setup: Setup, options: Mapping[str, Any], rules: Sequence[Rule], file_rules: Sequence[Rule] = ()
) -> set[str]:
    """Refuse an idle inline option, and return the file's idle ones, to which `file_rules` apply too."""
    spellings = file_spellings(setup)
    idle = set()
    for path, value in options.items():
        reason = why_idle(path, value, [*rules, *file_rules] if path in spellings else rules)
        if reason and path not in spellings:
            raise no_effect(path, reason)
        if reason:
            setup.notes.idle_options[spellings[path]] = reason
            idle.add(path)
    return idle


def await_reads(setup: Setup, names: Iterable[str], reader: str) -> None:
    """Count each of these options as idle if it is still unread on every rank when the ranks end."""
    if not (setup.trains or setup.cell.recorded.keys() & {FORWARD, DECODE}):
        note_unwitnessed(setup, names, "no check of the cell runs the model")
        return
    for name in names:
        setup.notes.awaited_options[name] = str(no_effect(name, f"{reader} never read it"))


def note_unwitnessed(setup: Setup, names: Iterable[str], reason: str) -> None:
    """List options that may well have an effect, but on nothing that the cell's checks run."""
    if listed := ", ".join(sorted(names)):
        setup.notes.note(not_witnessed(setup.cell.backend.in_notes, listed, since=reason))


def note_idle(setup: Setup) -> None:
    """List the idle options of the `options_file`. Every rank must call this, once it has run the engine."""
    backend = setup.cell.backend
    notes = setup.notes
    spellings = file_spellings(setup)
    if not (backend.options_file and spellings):
        return
    unread_by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(unread_by_rank, set(notes.unread_options))
    for path in sorted(spellings.keys() & notes.awaited_options.keys()):
        del notes.awaited_options[path]
        if all(path in unread for unread in unread_by_rank):
            notes.idle_options[spellings[path]] = "the engine never read it"
    if notes.idle_options:
        where = f"{backend.name}, from {backend.options_file.name}"
        notes.note(not_witnessed(where, by_reason(notes.idle_options)))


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
