"""Reads a data set in CSV or TSV, and tells such a table from lines of text."""

import itertools
import re
from collections import Counter
from pathlib import Path

from matrix.config.data.columns import Columns, is_name, plain_name
from matrix.config.data.fields import joins_texts
from matrix.config.data.table import Table, first_lines, listed, streamed
from matrix.config.files.csv_file import TAB_FIRST, Header, csv_rows, find_header, lenient_rows, rows_under
from matrix.config.files.text import read_lines
from runners.errors import UsageError

_RARE_DELIMITERS = "^~:"  # a table that has one of these is refused, with its name
_LINES_LOOKED_AT = 200
_CHARACTERS_LOOKED_AT = 500_000
_WORD = re.compile(r"[\w.-]*|Unnamed: \d+")
_NOT_DIVIDING = re.compile(r"<\||\|>|(?<=\d),(?=\d{3}\b)")  # in a special token, or between thousands


def read_delimited(path: Path, columns: Columns, delimiters: str) -> Table:
    if table := _table_with_text(path, columns, delimiters):
        return table
    names = _first_row_of_table(path, is_expected=True)
    if not names:
        _, names = next(csv_rows(read_lines(path), path, delimiters[0]), (0, []))
    if not names:
        return listed([])
    raise UsageError(
        f"{path}: {columns.ambiguous(names)} If it only has a prompt on each line, name it .txt."
    )


def table_in_text(path: Path, columns: Columns) -> Table | None:
    """The table in a file of another name, as a spreadsheet's .txt. None if the file is lines of text."""
    start = first_lines(path, 1)
    names = [name.strip('" \n') for name in re.split("[\t,;|]", start[0][1])] if start else []
    if names[1:] and all(map(_WORD.fullmatch, names)) and columns.has_text(names):
        return read_delimited(path, columns, TAB_FIRST)
    names = _first_row_of_table(path, is_expected=False)
    if not names:
        return None
    if table := _table_with_text(path, columns, TAB_FIRST):
        return table
    raise UsageError(
        f"{path} looks like a table: {columns.ambiguous(names)} "
        "If each whole line is a prompt, save it as JSON Lines."
    )


def _table_with_text(path: Path, columns: Columns, delimiters: str) -> Table | None:
    header = find_header(read_lines(path), columns.has_text, delimiters)
    if not header:
        return None
    above = [line for number, line in first_lines(path, header.line) if number < header.line]
    # A title has fewer fields. Under a line that is as wide, this is a row that only says "question".
    for fields in lenient_rows(above, header.delimiter):
        if sum(map(bool, fields)) >= max(2, len(header.names)) and not fields[0].startswith("#"):
            return None
    return _under_header(path, header)


def _first_row_of_table(path: Path, is_expected: bool) -> list[str]:
    """The first row's fields, if some delimiter gives most of the first rows one width. Else empty."""
    start = first_lines(path, _LINES_LOOKED_AT)
    lines = [_NOT_DIVIDING.sub("", line[:_CHARACTERS_LOOKED_AT]).lstrip(" ") for _, line in start]
    aligned = [re.sub(" {2,}", "\t", line) for line in lines]
    readings = [
        (lines, delimiter, delimiter in _RARE_DELIMITERS) for delimiter in TAB_FIRST + _RARE_DELIMITERS
    ]
    for text, delimiter, needs_header in [*readings, (aligned, "\t", True)]:
        rows = list(lenient_rows(text, delimiter, skips_spaces=False))
        wide = [fields for fields in rows if sum(bool(field.strip()) for field in fields) > 1]
        if len(wide) < 2:
            continue
        first = [field.strip() for field in wide[0]]
        has_header = all(map(is_name, first)) if delimiter in "\t|" else all(map(_WORD.fullmatch, first))
        if needs_header and not has_header:
            continue
        # In prose a space follows a comma, and a label such as "Q:".
        may_be_spaced = delimiter in "\t|" or (
            delimiter in ",;" and (is_expected or (has_header and len(wide) > 2))
        )
        if not may_be_spaced:
            wide = [fields for fields in wide if not any(field.startswith(" ") for field in fields[1:])]
        widths = Counter(map(len, wide))
        if max(widths.values(), default=0) < max(2, 0.6 * len(rows)):
            continue
        if needs_header:
            divider = "spaces" if text is aligned else repr(delimiter)
            raise UsageError(
                f"{path} looks like a table divided by {divider}, which is not read. Its columns are: "
                f"{', '.join(name[:40] for name in first[:20])}. Save it as CSV or JSON Lines."
            )
        return [field.strip() for field in max(wide, key=lambda fields: widths[len(fields)])]
    return []


def _under_header(path: Path, header: Header) -> Table:
    names = [plain_name(name) for name in header.names]
    twice = [name for name in names if name and names.count(name) > 1]
    if twice:
        raise UsageError(f"{path}, line {header.line}: two columns are named {twice[0][:40]}. Rename one.")
    # Between texts that are joined, a space is data; unless the header shows that it is only layout.
    keeps_spaces = joins_texts(names) and f"{header.delimiter} " not in header.text

    def parse(line: int, fields: list[str]) -> dict[str, str]:
        if any(map(str.strip, fields[len(names) :])):
            raise UsageError(
                f"{path}, line {line}: it has more fields than the header. "
                f"Put a field that has a {header.delimiter!r} in quotes."
            )
        pairs = itertools.zip_longest(header.names, fields, fillvalue="")
        return {name: field for name, field in pairs if name}

    return streamed(lambda: rows_under(header, read_lines(path), path, keeps_spaces), parse)
