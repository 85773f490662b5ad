"""JSON Lines, and JSON files that are read whole."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from matrix.config.data.columns import Columns
from matrix.config.data.messages import is_conversation
from matrix.config.data.table import Table, first_lines, line_by_line, listed, size_of_values
from matrix.config.data.token_rows import OFFSET_COLUMNS
from matrix.config.files.text import RowTooLarge, check_row_size, max_row_bytes, read_text, utf8_size
from runners.errors import UsageError

MAX_JSON_MEGABYTES = 100
_SPACE = re.compile(r"\s*")


def read_json(path: Path, columns: Columns) -> Table:
    """Reads JSON Lines, or else the whole file. The content decides, since either is saved as .json."""

    def parse(number: int, line: str) -> Any:
        try:
            return json.loads(line.strip())
        except (ValueError, RecursionError) as error:
            raise _not_json(path, number, error) from None

    with suppress(RowTooLarge):  # the line may hold a list of all rows
        start = [line for _, line in first_lines(path, 2)]
        if len(start) == 2 and all(map(is_json, start)):
            return line_by_line(path, parse)
    if path.stat().st_size > MAX_JSON_MEGABYTES * 10**6:
        raise UsageError(
            f"{path} does not start with a JSON value on each line, within the limit for a row, and as a "
            f"whole it is over the limit of {MAX_JSON_MEGABYTES} MB. JSON Lines and Parquet have no limit."
        )
    values = list(_values(read_text(path, MAX_JSON_MEGABYTES), path))
    rows = [value for value, _ in values]
    sizes = [size for _, size in values]
    if len(values) == 1:
        whole, size = values[0]
        rows = rows_in(whole, columns)
        if not (rows and rows[0] is whole):
            sizes = list(map(size_of_values, rows)) if size > max_row_bytes() else []
    for number, size in enumerate(sizes, 1):
        check_row_size(size, path, f"item {number}")
    return listed(rows)


def is_json(line: str) -> bool:
    try:
        json.loads(line.strip())
    except (ValueError, RecursionError):
        return False
    return True


def _values(text: str, path: Path) -> Iterator[tuple[Any, int]]:
    """Each JSON value of the text, with its size in bytes. jq writes several after each other."""
    end = 0
    decoder = json.JSONDecoder()
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _not_json(path, getattr(error, "lineno", 1), error) from None
        yield value, utf8_size(text[start:end])


def _not_json(path: Path, line: int, error: Exception) -> UsageError:
    cause = getattr(error, "msg", "it nests too deeply").removesuffix(" at").removesuffix(" starting")
    return UsageError(
        f"{path}, line {line}: not JSON ({cause}). JSON has double quotes, no comments and no last comma."
    )


def rows_in(value: Any, columns: Columns) -> list[Any]:
    """The rows of a file that holds one value."""
    if isinstance(value, list):
        return [value] if is_conversation(value) or (value and isinstance(value[0], int)) else value
    if not (value and isinstance(value, dict)):
        return [value] if value else []
    lists = {name: column for name, column in value.items() if isinstance(column, list)}
    names = list(filter(columns.holds_text, value))
    if not names:
        # As in {"data": [...]}.
        return rows_in(next(iter(lists.values())), columns) if len(lists) == 1 else [value]
    main = lists.get(names[0])
    if main and isinstance(main[0], list | str):
        return _rows_of_batch(lists, main)
    return [value]


def _rows_of_batch(lists: dict[str, list[Any]], main: list[Any]) -> list[dict[str, Any]]:
    """The rows of a collated batch: a list for each column, with offsets that run through all rows."""
    rows = []
    first = 0
    for index, tokens in enumerate(main):
        row = {name: column[index] for name, column in lists.items() if index < len(column)}
        stop = first + (len(tokens) if isinstance(tokens, list) else 0)
        for name in lists.keys() & OFFSET_COLUMNS:
            if all(isinstance(offset, int) for offset in lists[name]):
                row[name] = [offset - first for offset in lists[name] if first <= offset <= stop]
        rows.append(row)
        first = stop
    return rows
