"""What a result may show of its cell, and of what its jobs said."""

import re
from enum import Enum
from typing import Any

from runners.base.records import digest
from runners.cell import Cell, cell_id
from runners.notes import kind_of
from runners.privacy.harmless import is_harmless
from runners.privacy.private import keyed_digest
from runners.privacy.redactor import Redactor
from runners.privacy.secrets.declared import as_setting
from runners.privacy.secrets.patterns import BLANK, is_label, is_secret_option
from runners.privacy.secrets.values import flag_values, is_opaque
from runners.result import Axes, CellResult

# These fields hold only matrix's own words and figures, or are shown in another way.
_AS_THEY_ARE = {"check", "series", "device", "device_name", "versions", "id", "axes", "cell", "stamp"}
_MAY_QUOTE_DATA = {"reason", "asides", "notes", "log_tail"}
_SHORTEST_OPAQUE = 12  # characters of an argument that matrix does not know
_PLAIN = re.compile(r"(?i)true|false|none|null|\d{0,4}|<.*>|.*\{\w+\}.*")


def shown_axes(cell: Cell) -> Axes:
    return Axes(**{axis: as_setting(name) for axis, name in vars(cell.axes).items()})


def shown_id(cell: Cell) -> str:
    """The id under which `out` knows the cell. It differs if an axis came from `${oc.env:NAME}`."""
    return cell_id(shown_axes(cell))


def shown_result(result: CellResult, cell: Cell, redactor: Redactor) -> CellResult:
    public_id = shown_id(cell)

    def shown(value: Any, field: str) -> Any:
        if isinstance(value, dict):
            return {
                redactor.secrets(key) if field == "code" else key: (
                    child if key in _AS_THEY_ARE else shown(child, key)
                )
                for key, child in value.items()
            }
        if isinstance(value, list | tuple):
            return [shown(child, field) for child in value]
        if not isinstance(value, str) or isinstance(value, Enum):
            return value
        text = value.replace(result.id, public_id)
        return redactor.output(text) if field in _MAY_QUOTE_DATA else redactor.secrets(text)

    return CellResult.model_validate(shown(result.but(cell={}).model_dump(), "")).but(
        id=public_id,
        axes=shown_axes(cell),
        note_kinds=tuple(map(kind_of, result.notes)),
        cell=shown_config(result.cell, redactor),
        stamp=result.stamp and keyed_digest(result.stamp),
    )


def shown_config(data: Any, redactor: Redactor, key: str = "") -> Any:
    """A cell or a job as plain data: variables without values, data as a digest, and secrets blanked."""
    if key == "prompts" and data:
        return [f"sha256:{digest(data)}"]
    if isinstance(data, dict):
        if key == "env":
            return {name: _as_label(value, redactor) for name, value in data.items()}
        shown = {name: shown_config(child, redactor, name) for name, child in data.items()}
        if key == "options_file":
            shown["digest"] = keyed_digest(data["digest"])
        if key in ("script", "serve") and "folder" in data:
            field = "arguments" if key == "script" else "words"
            shown[field] = _shown_words(data[field], data["folder"], redactor)
        return shown
    if isinstance(data, list):
        return [shown_config(child, redactor, key) for child in data]
    if not isinstance(data, str):
        return data
    if is_secret_option(key) and not (_PLAIN.fullmatch(data) or is_harmless(data)):
        return _as_label(data, redactor)
    return redactor.whole(data)


def _shown_words(words: list[str], folder: str, redactor: Redactor) -> list[str]:
    """A flag's name need not say that it takes a secret, so a long value that means nothing here goes too."""
    shown = []
    for word, (flag, value) in zip(words, flag_values(words), strict=True):
        new = redactor.whole(value)
        if is_secret_option(flag) and not _PLAIN.fullmatch(value):
            new = _as_label(value, redactor)
        elif new == value and len(value) >= _SHORTEST_OPAQUE and is_opaque(value, folder):
            new = BLANK
        shown.append(word.removesuffix(value) + new)
    return shown


def _as_label(value: Any, redactor: Redactor) -> str:
    shown = redactor.whole(str(value))
    return shown if shown.startswith("${oc.env:") and is_label(shown) else BLANK
