"""What a rank does about an `options_file`. The file serves many cells, so an idle option is only listed."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist

from runners.backends.protocol import Setup
from runners.backends.rules.idle import Rule, why_idle
from runners.errors import UsageError
from runners.options_file import by_reason


def spellings(setup: Setup) -> dict[str, str]:
    """The options that came from the file, each with the name that it has there."""
    file = setup.cell.backend.options_file
    return file.reading.spellings if file else {}


def hold_file_to_cell(setup: Setup) -> None:
    """Planning found these. They are raised here so that they cost this cell alone."""
    if not (file := setup.cell.backend.options_file):
        return
    if file.reading.refusal:
        raise UsageError(f"{file.name}: {file.reading.refusal}")
    for name, reason in file.reading.objections.items():
        setup.notes.object_to(f"config.{name}", f"{file.name}: {reason}")


def list_idle(setup: Setup, options: Mapping[str, Any], rules: Iterable[Rule]) -> set[str]:
    """The file's options that these rules find idle. `note_idle` reports them."""
    names, rules = spellings(setup), list(rules)
    idle = {path: why for path in names if (why := why_idle(path, options.get(path), rules))}
    setup.notes.idle_options |= {names[path]: why for path, why in idle.items()}
    return set(idle)


def note_idle(setup: Setup) -> None:
    """Every rank must call this, once it has run the engine."""
    backend, notes, names = setup.cell.backend, setup.notes, spellings(setup)
    if not (backend.options_file and names):
        return
    unread: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(unread, set(notes.unread_options))
    for path in sorted(names.keys() & notes.awaited_options.keys()):
        del notes.awaited_options[path]
        if all(path in theirs for theirs in unread):
            notes.idle_options[names[path]] = "the engine never read it"
    if notes.idle_options:
        where = f"{backend.name}, from {backend.options_file.name}"
        notes.note(f"Not witnessed on {where}: {by_reason(notes.idle_options)}.")
