"""CSV and its kin, and how such a table is told from lines of text."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from matrix.config.data.columns import Columns, is_name, plain_name
from matrix.config.data.fields import joins_texts
from matrix.config.data.table import FENCE, Table, filled_lines, first_lines, streamed
from matrix.config.files.text import check_row_size, max_row_bytes, read_lines, utf8_size
from runners.errors import UsageError

COMMA_FIRST, TAB_FIRST = ",;\t|", "\t,;|"
_RARE_DELIMITERS = "^~:"  # tables that have these are named, not read
_MAX_TITLE_ROWS = 20
_LINES_LOOKED_AT, _CHARACTERS_LOOKED_AT = 200, 500_000
_WORD = re.compile(r"[\w.-]*|Unnamed: \d+")
_NOT_DIVIDING = re.compile(r"<\||\|>|(?<=\d),(?=\d{3}\b)")  # in a special token, or between thousands
_DIVIDED_WORDS = re.compile(r"\w+([^\w\s]\w+)+")
_RULE = re.compile(r"[-:]{6,}")  # under the header of a Markdown table


@dataclass(frozen=True)
class _Header:
    names: list[str]
    delimiter: str
    line: int
    text: str


def read_delimited(path: Path, columns: Columns, delimiters: str) -> Table:
    header = _find_header(path, columns, delimiters)
    if header:
        return _under_header(path, header)
    names = _first_row_of_table(path, is_expected=True)
    if not names:
        _, names = next(_rows(path, delimiters[0]), (0, []))
        has_header = names and (_WORD.fullmatch(names[0]) or _DIVIDED_WORDS.fullmatch(names[0]))
        if not has_header and all(len(fields) == 1 for _, fields in _rows(path, delimiters[0])):
            return streamed(lambda: _rows(path, delimiters[0]), lambda _, fields: fields[0])
    raise UsageError(
        f"{path}: {columns.ambiguous(names)} If it only has a prompt on each line, name it .txt."
    )


def table_in_text(path: Path, columns: Columns) -> Table | None:
    """A spreadsheet saves its tab-separated text as .txt. None if the file is lines of text."""
    start = first_lines(path, 1)
    names = [name.strip('" \n') for name in re.split("[\t,;|]", start[0][1])] if start else []
    if names[1:] and all(map(_WORD.fullmatch, names)) and any(map(columns.holds_text, names)):
        return read_delimited(path, columns, TAB_FIRST)
    names = _first_row_of_table(path, is_expected=False)
    if not names:
        return None
    header = _find_header(path, columns, TAB_FIRST)
    if header:
        return _under_header(path, header)
    raise UsageError(
        f"{path} looks like a table: {columns.ambiguous(names)} "
        "If each whole line is a prompt, save it as JSON Lines."
    )


def _find_header(path: Path, columns: Columns, delimiters: str) -> _Header | None:
    start = first_lines(path, _MAX_TITLE_ROWS)
    # Of the first line that names a column, the reading with the most fields.
    for number, line in start:
        readings = {delimiter: next(_leniently([line], delimiter), []) for delimiter in delimiters}
        found = [delimiter for delimiter, names in readings.items() if any(map(columns.holds_text, names))]
        if not found:
            continue
        delimiter = max(found, key=lambda delimiter: len(readings[delimiter]))
        width = max(2, len(readings[delimiter]))
        above = _leniently([line for at, line in start if at < number], delimiter)
        # A title is narrower. Under a line as wide, this is a row that only says "question".
        if all(sum(map(bool, fields)) < width or fields[0].startswith("#") for fields in above):
            return _Header([name.strip() for name in readings[delimiter]], delimiter, number, line)
        break
    return None


def _first_row_of_table(path: Path, is_expected: bool) -> list[str]:
    """Empty unless most of the first rows have the same number of fields, under some delimiter."""
    start = itertools.islice(filled_lines(path), _LINES_LOOKED_AT)
    lines = [_NOT_DIVIDING.sub("", line[:_CHARACTERS_LOOKED_AT]).lstrip(" ") for _, line in start]
    aligned = [re.sub(" {2,}", "\t", line) for line in lines]
    readings = [
        (lines, delimiter, delimiter in _RARE_DELIMITERS) for delimiter in TAB_FIRST + _RARE_DELIMITERS
    ]
    for text, delimiter, needs_header in [*readings, (aligned, "\t", True)]:
        rows = list(_leniently(text, delimiter, skips_spaces=False))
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
        for width, count in Counter(map(len, wide)).most_common(1):
            if count < max(2, 0.6 * len(rows)):
                continue
            if needs_header:
                divider = "spaces" if text is aligned else repr(delimiter)
                raise UsageError(
                    f"{path} looks like a table divided by {divider}, which is not read. Its columns are: "
                    f"{', '.join(name[:40] for name in first[:20])}. Save it as CSV or JSON Lines."
                )
            return next([field.strip() for field in fields] for fields in wide if len(fields) == width)
    return []


def _leniently(lines: Sequence[str], delimiter: str, skips_spaces: bool = True) -> Iterator[list[str]]:
    csv.field_size_limit(max_row_bytes() + 1)
    with suppress(csv.Error):
        yield from csv.reader(lines, delimiter=delimiter, skipinitialspace=skips_spaces)


def _rows(path: Path, delimiter: str, keeps_spaces: bool = False) -> Iterator[tuple[int, list[str]]]:
    line, size = 1, 0

    def measured_lines() -> Iterator[str]:
        """A field in quotes may span lines, each of them under the limit."""
        nonlocal size
        limit = max_row_bytes()
        for text in read_lines(path):
            size += utf8_size(text)
            if size > limit:
                check_row_size(size - text.endswith("\n"), path, f"line {line}")
            yield text

    csv.field_size_limit(max_row_bytes() + 1)
    # Where it is not strict, a stray quote swallows the rows after it.
    reader = csv.reader(measured_lines(), delimiter=delimiter, skipinitialspace=not keeps_spaces, strict=True)
    try:
        for fields in reader:
            stripped = [field.strip() for field in fields]
            joined = "".join(stripped)
            if joined and not FENCE.fullmatch(joined) and not (delimiter == "|" and _RULE.fullmatch(joined)):
                yield line, fields if keeps_spaces else stripped
            line, size = reader.line_num + 1, 0
    except csv.Error as error:
        raise UsageError(
            f'{path}, line {line}: {error}. Put a field that has a " in quotes, and write that one as "".'
        ) from None


def _under_header(path: Path, header: _Header) -> Table:
    names, delimiter = [plain_name(name) for name in header.names], header.delimiter
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UsageError(f"{path}, line {header.line}: two columns are named {twice[0][:40]}. Rename one.")
    # Between texts that are joined, a space is data; unless the header shows that it is only layout.
    keeps_spaces = joins_texts(names) and f"{delimiter} " not in header.text

    def rows() -> Iterator[tuple[int, list[str]]]:
        for line, fields in _rows(path, delimiter, keeps_spaces):
            # Files that were joined repeat their header.
            if line > header.line and fields != header.names:
                yield line, fields

    def parse(line: int, fields: list[str]) -> dict[str, str]:
        if any(map(str.strip, fields[len(names) :])):
            raise UsageError(
                f"{path}, line {line}: it has more fields than the header. "
                f"Put a field that has a {delimiter!r} in quotes."
            )
        pairs = itertools.zip_longest(header.names, fields, fillvalue="")
        return {name: field for name, field in pairs if name}

    return streamed(rows, parse)
