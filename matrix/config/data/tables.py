"""Each file format as a table: a count of rows, and a way to fetch a few of them."""

import csv
import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matrix.config.data.columns import Columns, plain_name, rows_in
from matrix.config.text import MAX_LINE_MEGABYTES, read_lines, read_text
from matrix.config.yaml_file import load_yaml_data
from runners.errors import UsageError
from runners.models.files import refuse_pointer

MAX_JSON_MEGABYTES = 100
_MAX_TITLE_ROWS = 20
_PARQUET_BATCH_ROWS = 64
_NOT_READ = (
    ".xlsx",
    ".xls",
    ".ods",
    ".arrow",
    ".feather",
    ".zip",
    ".zst",
    ".bz2",
    ".xz",
    ".pt",
    ".pkl",
    ".npy",
)
_NAME = re.compile(r"[\w.-]*|Unnamed: \d+")
_FENCE = re.compile(r"```\w*\s*")  # left around data that was copied from a chat
_SPACE = re.compile(r"\s*")

Row = tuple[str, Any]  # its place in the file, and its value


@dataclass(frozen=True)
class Table:
    num_rows: int
    fetch: Callable[[Collection[int]], Iterator[Row]]  # the rows with these indices, in the file's order


def open_table(path: Path, columns: Columns) -> Table:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _NOT_READ:
        raise UsageError(f"{path}: {suffix} files are not read. Save it as JSON Lines, Parquet or CSV.")
    refuse_pointer(path)
    return _FORMATS.get(suffix, _text)(path, columns)


def _streamed(rows: Callable[[], Iterator[tuple[int, Any]]], parse: Callable[[int, Any], Any]) -> Table:
    """One pass counts the rows, and a second parses only those that are wanted."""

    def fetch(wanted: Collection[int]) -> Iterator[Row]:
        chosen = (row for index, row in enumerate(rows()) if index in wanted)
        return ((f"line {line}", parse(line, raw)) for line, raw in chosen)

    return Table(sum(1 for _ in rows()), fetch)


def _listed(values: Sequence[Any]) -> Table:
    return Table(len(values), lambda wanted: ((f"item {i + 1}", values[i]) for i in sorted(wanted)))


def _filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    for row in enumerate(read_lines(path), 1):
        if (line := row[1]) and not line.isspace() and not (line[0] == "`" and _FENCE.fullmatch(line)):
            yield row


def _text(path: Path, columns: Columns) -> Table:
    first = next(_filled_lines(path), (0, ""))[1].strip()
    if first.startswith(('{"', '[{"')) or first in ("[", "{"):
        return _json(path, columns)
    # A spreadsheet saves its tab-separated text as .txt.
    names = [name.strip('" ') for name in re.split("[\t,;]", first)]
    if names[1:] and all(map(_NAME.fullmatch, names)) and any(map(columns.holds_text, names)):
        return _FORMATS[".tsv"](path, columns)
    return _streamed(lambda: _filled_lines(path), lambda _, line: line.strip())


def _json(path: Path, columns: Columns) -> Table:
    """By its content, since JSON Lines are often saved as .json."""

    def parse(number: int, line: str) -> Any:
        try:
            return json.loads(line.strip())
        except (ValueError, RecursionError) as error:
            raise _not_json(path, number, error) from None

    try:
        if len([parse(*line) for line in itertools.islice(_filled_lines(path), 2)]) == 2:
            return _streamed(lambda: _filled_lines(path), parse)
    except UsageError:
        pass  # a value may span several lines, or fill a very long one
    if path.is_file() and path.stat().st_size > MAX_JSON_MEGABYTES * 10**6:
        raise UsageError(
            f"{path} does not start with a JSON value on each line, so it is read whole, and it is over the "
            f"limit of {MAX_JSON_MEGABYTES} MB. JSON Lines and Parquet have no limit."
        )
    values = list(_json_values(read_text(path, MAX_JSON_MEGABYTES), path))
    return _listed(rows_in(values[0], columns) if len(values) == 1 else values)


def _json_values(text: str, path: Path) -> Iterator[Any]:
    """Several may follow each other, as jq writes them."""
    end, decoder = 0, json.JSONDecoder()
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _not_json(path, getattr(error, "lineno", 1), error) from None
        yield value


def _not_json(path: Path, line: int, error: Exception) -> UsageError:
    cause = getattr(error, "msg", "it nests too deeply").removesuffix(" at").removesuffix(" starting")
    return UsageError(
        f"{path}, line {line}: not JSON ({cause}). JSON has double quotes, no comments and no last comma."
    )


def _yaml(path: Path, columns: Columns) -> Table:
    return _listed(rows_in(load_yaml_data(path), columns))


def _csv_rows(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    # Where it is not strict, a stray quote swallows the rows after it.
    reader = csv.reader(read_lines(path), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for fields in reader:
            if any(fields := [field.strip() for field in fields]) and not _FENCE.fullmatch("".join(fields)):
                yield line, fields
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f'{path}, line {line}: {error}. Put a field that has a " in quotes, and write that one as "".'
        ) from None


def _csv(path: Path, columns: Columns, delimiters: str) -> Table:
    csv.field_size_limit(MAX_LINE_MEGABYTES * 10**6)
    start = list(itertools.islice(_filled_lines(path), _MAX_TITLE_ROWS))
    # Of the first line that names a column, the reading with the most fields.
    for number, line in start:
        readings = [
            (next(csv.reader([line], delimiter=each, skipinitialspace=True)), each) for each in delimiters
        ]
        if found := [(names, each) for names, each in readings if any(map(columns.holds_text, names))]:
            names, delimiter = max(found, key=lambda reading: len(reading[0]))
            above = csv.reader((line for at, line in start if at < number), delimiter=delimiter)
            # A title is narrower. Under a line as wide, this is a row that only says "question".
            if all(
                sum(map(bool, fields)) < max(2, len(names)) or fields[0].startswith("#") for fields in above
            ):
                return _under_header(path, delimiter, number, [name.strip() for name in names])
            break
    _, first = next(_csv_rows(path, delimiters[0]), (0, []))
    if any(len(fields) > 1 for _, fields in _csv_rows(path, delimiters[0])) or (
        first and _NAME.fullmatch(first[0])
    ):
        raise UsageError(
            f"{path}: {columns.ambiguous(first)} If it only has a prompt on each line, name it .txt."
        )
    return _streamed(lambda: _csv_rows(path, delimiters[0]), lambda _, fields: fields[0])


def _under_header(path: Path, delimiter: str, header_line: int, header: list[str]) -> Table:
    names = [plain_name(name) for name in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UsageError(f"{path}, line {header_line}: two columns are named {twice[0]}. Rename one.")

    def rows() -> Iterator[tuple[int, list[str]]]:
        # Files that were joined repeat their header.
        return (row for row in _csv_rows(path, delimiter) if row[0] > header_line and row[1] != header)

    def parse(line: int, fields: list[str]) -> dict[str, str]:
        if any(fields[len(header) :]):
            raise UsageError(
                f"{path}, line {line}: it has more fields than the header. "
                f"Put a field that has a {delimiter!r} in quotes."
            )
        return {name: field for name, field in itertools.zip_longest(header, fields, fillvalue="") if name}

    return _streamed(rows, parse)


def _parquet(path: Path, _columns: Columns) -> Table:
    try:
        import pyarrow.parquet  # only here: it is slow to load
    except ImportError:
        raise UsageError(f"{path}: Parquet needs pyarrow. Install it with: pip install pyarrow") from None

    def unreadable(error: Exception) -> UsageError:
        return UsageError(f"Cannot read {path} as Parquet: {' '.join(str(error).split())[:200]}")

    try:
        # Without a buffer it reads a whole row group at once, which may be all of the file.
        file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    except (OSError, pyarrow.ArrowException) as error:
        raise unreadable(error) from None

    def fetch(wanted: Collection[int]) -> Iterator[Row]:
        first = 0
        try:
            for batch in file.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False):
                for index in filter(wanted.__contains__, range(first, first + len(batch))):
                    yield f"row {index + 1}", batch.slice(index - first, 1).to_pylist()[0]
                first += len(batch)
        except (OSError, pyarrow.ArrowException) as error:
            raise unreadable(error) from None

    return Table(file.metadata.num_rows, fetch)


_FORMATS: dict[str, Callable[[Path, Columns], Table]] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _json),
    **dict.fromkeys((".yaml", ".yml"), _yaml),
    **dict.fromkeys((".parquet", ".pq"), _parquet),
    ".csv": functools.partial(_csv, delimiters=",;\t|"),
    ".tsv": functools.partial(_csv, delimiters="\t,;|"),
}
