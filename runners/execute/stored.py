"""What a result says of its cell and its log. `runners.privacy` blanks it on its way to `out`."""

import re
from pathlib import Path
from typing import Any

from runners.cell import Cell
from runners.result import CellResult

_LOG_TAIL_LINES, _LOG_TAIL_BYTES = 30, 6000
# These would make up most of result.json. They follow from the model's config and the backend's file, and a
# check names the known fault that it met.
_BULKY: dict[str, Any] = {
    "model": {"traits": {"parameters", "config"}, "full_size": {"parameters", "config"}},
    "backend": {"known_faults"},
}


def ready_to_store(result: CellResult, cell: Cell, log: Path) -> CellResult:
    return result.but(cell=_as_data(cell), log_tail=_tail(log))


def _as_data(cell: Cell) -> dict[str, Any]:
    twin = cell.twin and _as_data(cell.twin)
    return cell.but(twin=None).model_dump(mode="json", exclude=_BULKY) | {"twin": twin}


def _tail(log: Path) -> str:
    try:
        with log.open("rb") as file:
            start = file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
            text = file.read().decode(errors="replace")
    except OSError:
        return ""
    if start:
        # The end of a secret would not be recognised, so the line that was cut goes, or else its first word.
        text = text.partition("\n")[2] or re.sub(r"^\S*", "", text)
    return "\n".join(text.splitlines()[-_LOG_TAIL_LINES:])
