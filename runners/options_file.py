"""A team's own file of options, and what a backend's spec makes of it for one cell."""

from collections.abc import Mapping
from typing import Any

from runners.base.records import Record


class Unapplied(Record):
    """An option that the team's training acts on, and that the cell runs without."""

    reason: str
    only_in_training: bool = False  # it leaves the forward pass as it is


class FileOptions(Record):
    """One cell's reading of the file."""

    options: dict[str, Any] = {}
    set_aside: dict[str, str] = {}  # the file's entry: why it is not used
    # By dotted path, the file's name for each option that may be idle. It is then listed, and not refused.
    spellings: dict[str, str] = {}
    unapplied: dict[str, Unapplied] = {}  # some of those; the checks that they reach are `unjudged`
    refusal: str | None = None  # why the file does not fit this cell, which is then an `error`
    objections: dict[str, str] = {}  # by option, how it departs from the model; the first check then fails
    notes: tuple[str, ...] = ()


class OptionsFile(Record):
    name: str
    digest: str  # of the content, for `resume`
    # A flag is a key that starts with `--`. A planned cell has `reading` in place of the content, which
    # may hold paths and secrets that do not belong in a report.
    content: dict[str, Any]
    conditional: tuple[str, ...] = ()  # flags that a script gives only under an `if` or in a loop
    inherited: dict[str, Any] = {}  # the `options` of the extended backend, which lie under the file's
    reading: FileOptions = FileOptions()


def by_reason(reasons: Mapping[str, str]) -> str:
    """As in "a, b (one reason); c (another)"."""
    groups = {why: [name for name in reasons if reasons[name] == why] for why in reasons.values()}
    return "; ".join(f"{', '.join(names)} ({why})" for why, names in groups.items())
