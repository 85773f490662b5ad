"""Finds the header of a CSV file and splits its rows, as spreadsheets and people save them."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from matrix.config.files.text import FENCE, check_row_size, filled_lines, max_row_bytes, utf8_size
from runners.errors import UsageError

COMMA_FIRST = ",;\t|"
TAB_FIRST = "\t,;|"
_MAX_TITLE_ROWS = 20
_RULE = re.compile(r"[-:]{6,}")  # under the header of a Markdown table


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    line: int
    text: str


def find_header(
    lines: Iterable[str], is_header: Callable[[list[str]], bool], delimiters: str
) -> Header | None:
    """The first line that `is_header` accepts, split at the delimiter that gives the most fields."""
    for number, line in itertools.islice(filled_lines(lines), _MAX_TITLE_ROWS):
        readings = {delimiter: next(lenient_rows([line], delimiter), []) for delimiter in delimiters}
        accepted = [delimiter for delimiter in delimiters if is_header(readings[delimiter])]
        if accepted:
            delimiter = max(accepted, key=lambda delimiter: len(readings[delimiter]))
            return Header([name.strip() for name in readings[delimiter]], delimiter, number, line)
    return None


def lenient_rows(lines: Iterable[str], delimiter: str, skips_spaces: bool = True) -> Iterator[list[str]]:
    """The fields of each row, up to the first error. It serves to try a delimiter."""
    csv.field_size_limit(max_row_bytes() + 1)
    with suppress(csv.Error):
        yield from csv.reader(lines, delimiter=delimiter, skipinitialspace=skips_spaces)


def csv_rows(
    lines: Iterable[str], path: Path, delimiter: str, keeps_spaces: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """The fields of each row that holds data, with the number of its first line."""
    line = 1
    size = 0

    def measured_lines() -> Iterator[str]:
        """Holds a row to the limit, though a field in quotes may span lines that are each under it."""
        nonlocal size
        limit = max_row_bytes()
        for text in lines:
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
            line = reader.line_num + 1
            size = 0
    except csv.Error as error:
        raise UsageError(
            f'{path}, line {line}: {error}. Put a field that has a " in quotes, and write that one as "".'
        ) from None


def rows_under(
    header: Header, lines: Iterable[str], path: Path, keeps_spaces: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header, without the repeats of it that joined files have."""
    rows = csv_rows(lines, path, header.delimiter, keeps_spaces)
    return ((line, fields) for line, fields in rows if line > header.line and fields != header.names)
