"""The errors for an option that has the wrong type, contradicts the cell or does nothing in it."""

from typing import Any

from runners.backends.protocol import Setup
from runners.errors import UsageError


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


def report_file_mismatches(setup: Setup) -> None:
    """Report where planning found the `options_file` not to fit. In a rank, that costs this cell alone."""
    file = setup.cell.backend.options_file
    if not file:
        return
    if file.reading.refusal:
        raise UsageError(f"{file.name}: {file.reading.refusal}")
    for name, reason in file.reading.objections.items():
        setup.notes.object_to(f"config.{name}", f"{file.name}: {reason}")
