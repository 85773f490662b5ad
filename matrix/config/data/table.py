"""What every file format becomes: a count of rows, and a way to fetch a few of them."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matrix.config.files.text import filled_lines, read_lines, utf8_size

_BYTES_OF_A_NUMBER = 4

Row = tuple[str, Any]  # its place in the file, and its value


class BadRow(Exception):
    """A row cannot be read. The message quotes no data, and the reader adds the row's place."""


@dataclass(frozen=True)
class Table:
    num_rows: int
    fetch: Callable[[Collection[int]], Iterator[Row]]  # the rows with these indices, in the file's order
    split: str | None = None  # of a folder that has several


def streamed(rows: Callable[[], Iterator[tuple[int, Any]]], parse: Callable[[int, Any], Any]) -> Table:
    """A table of a text file. One pass counts the rows, and a second parses those that are wanted."""

    def fetch(wanted: Collection[int]) -> Iterator[Row]:
        chosen = (row for index, row in enumerate(rows()) if index in wanted)
        return ((f"line {line}", parse(line, raw)) for line, raw in chosen)

    return Table(sum(1 for _ in rows()), fetch)


def line_by_line(path: Path, parse: Callable[[int, str], Any]) -> Table:
    return streamed(lambda: filled_lines(read_lines(path)), parse)


def listed(values: Sequence[Any]) -> Table:
    return Table(len(values), lambda wanted: ((f"item {i + 1}", values[i]) for i in sorted(wanted)))


def first_lines(path: Path, count: int) -> list[tuple[int, str]]:
    return list(itertools.islice(filled_lines(read_lines(path)), count))


def size_of_values(row: Any) -> int:
    """The size in bytes of a row that has no line of its own to measure."""
    total = 0
    pending = [row]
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
