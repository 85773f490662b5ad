"""What every file format becomes: a count of rows, and a way to fetch a few of them."""

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matrix.config.files.text import read_lines, utf8_size

FENCE = re.compile(r"```\w*\s*")  # left around data that was copied from a chat
_BYTES_OF_A_NUMBER = 4

Row = tuple[str, Any]  # its place in the file, and its value


class BadRow(Exception):
    """The message names the cause, and quotes no data. The reader adds the place."""


@dataclass(frozen=True)
class Table:
    num_rows: int
    fetch: Callable[[Collection[int]], Iterator[Row]]  # the rows with these indices, in the file's order
    split: str | None = None  # of a folder that has several


def streamed(rows: Callable[[], Iterator[tuple[int, Any]]], parse: Callable[[int, Any], Any]) -> Table:
    """One pass counts the rows, and a second parses only those that are wanted."""

    def fetch(wanted: Collection[int]) -> Iterator[Row]:
        chosen = (row for index, row in enumerate(rows()) if index in wanted)
        return ((f"line {line}", parse(line, raw)) for line, raw in chosen)

    return Table(sum(1 for _ in rows()), fetch)


def listed(values: Sequence[Any]) -> Table:
    return Table(len(values), lambda wanted: ((f"item {i + 1}", values[i]) for i in sorted(wanted)))


def filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    for row in enumerate(read_lines(path), 1):
        line = row[1]
        if line and not line.isspace() and not (line[0] == "`" and FENCE.fullmatch(line)):
            yield row


def first_lines(path: Path, count: int) -> list[tuple[int, str]]:
    return list(itertools.islice(filled_lines(path), count))


def size_of_values(row: Any) -> int:
    """In bytes, for a row that has no line of its own to measure."""
    total, pending = 0, [row]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list):
            pending += value
        elif isinstance(value, str):
            total += utf8_size(value)
        elif isinstance(value, bytes):
            total += len(value)
        elif value is not None:
            total += _BYTES_OF_A_NUMBER
    return total
