"""Gives a cell the options of its backend's `options_file`."""

from collections.abc import Iterator, Mapping
from typing import Any

from runners.backends.spec import BackendSpec
from runners.base.dotted import merge_options
from runners.cell import Cell
from runners.declared.check_specs import CHECK_SPECS
from runners.errors import UsageError
from runners.obstacles import Unjudged
from runners.options_file import by_reason


def adopt_options_file(cell: Cell, spec: BackendSpec) -> Cell:
    """The file's options lie over those of the extended backend, and under the inline ones."""
    backend = cell.backend
    if not (file := backend.options_file):
        return cell
    try:
        reading = file.reading if cell.model.obstacle else spec.file_options(cell, file)
    except UsageError as error:
        raise UsageError(f"Backend {backend.name}: {file.name}: {error}") from None
    options = _laid_over(merge_options(file.inherited, reading.options), backend.options)
    # An inline option is held to the usual rules, even where the file has it too.
    inline = set(_paths(backend.options))
    spellings = {path: name for path, name in reading.spellings.items() if path not in inline}
    file = file.but(content={}, reading=reading.but(options={}, spellings=spellings))
    return cell.but(backend=backend.but(options=options, options_file=file))


def _laid_over(under: Mapping[str, Any], inline: Mapping[str, Any]) -> dict[str, Any]:
    """An inline null takes the file's entry away."""
    merged = dict(under)
    for key, value in inline.items():
        if value is None and key in merged:
            del merged[key]
        elif isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _laid_over(merged[key], value)
        else:
            merged[key] = value
    return merged


def _paths(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        yield from (f"{key}.{path}" for path in _paths(value)) if isinstance(value, dict) else [key]


def with_unapplied_options(cell: Cell) -> Cell:
    """A pass without such an option would not speak for the training that has it."""
    if not (file := cell.backend.options_file) or file.reading.refusal:
        return cell
    reasons = {}
    for path, unapplied in file.reading.unapplied.items():
        if path not in file.reading.spellings:  # an inline option or `without` took it away
            continue
        reason = Unjudged(
            f"{file.name} has {file.reading.spellings[path]}, which this cell cannot run: "
            f"{unapplied.reason}. To test the rest, give the backend file options: {_taking_away(path)}"
        )
        for check in cell.checks:
            if CHECK_SPECS[check].trains if unapplied.only_in_training else check != "weights":
                reasons[check] = reason
    return cell.with_obstacles(reasons)


def _taking_away(path: str) -> str:
    text = "null"
    for key in reversed(path.split(".")):
        text = f"{{{key}: {text}}}"
    return text


def file_notes(cell: Cell) -> Iterator[str]:
    if (file := cell.backend.options_file) and cell.runnable and not file.reading.refusal:
        if file.reading.set_aside:
            yield f"{cell.backend.name} set aside from {file.name}: {by_reason(file.reading.set_aside)}."
        yield from file.reading.notes
