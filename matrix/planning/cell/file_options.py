"""Gives a cell the options of its backend's `options_file`."""

from collections.abc import Iterator

from runners.backends.spec import BackendSpec
from runners.base.dotted import flattened, merge_options
from runners.cell import Cell
from runners.declared.check_specs import CHECK_SPECS
from runners.errors import prefixed
from runners.obstacles import Unjudged
from runners.options_file import by_reason


def adopt_options_file(cell: Cell, spec: BackendSpec) -> Cell:
    """The cell with the file's options, which override the extended backend's but not the inline ones."""
    backend = cell.backend
    file = backend.options_file
    if not file:
        return cell
    with prefixed(f"Backend {backend.name}: {file.name}"):
        reading = file.reading if cell.model.obstacle else spec.file_options(cell, file)
    options = merge_options(
        merge_options(file.inherited, reading.options), backend.options, null_removes=True
    )
    # An inline option is held to the usual rules, even where the file has it too.
    inline = dict(flattened(backend.options))
    spellings = {path: name for path, name in reading.spellings.items() if path not in inline}
    file = file.but(content={}, reading=reading.but(options={}, spellings=spellings))
    return cell.but(backend=backend.but(options=options, options_file=file))


def with_unapplied_options(cell: Cell) -> Cell:
    """Makes the checks `unjudged` that an option of the file would affect, if the cell cannot run it."""
    file = cell.backend.options_file
    if not file or file.reading.refusal:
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
    file = cell.backend.options_file
    if file and cell.runnable and not file.reading.refusal:
        if file.reading.set_aside:
            yield f"{cell.backend.name} set aside from {file.name}: {by_reason(file.reading.set_aside)}."
        yield from file.reading.notes
