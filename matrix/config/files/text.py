"""Reads text files as editors, Windows and spreadsheets save them."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runners.errors import UsageError

MAX_ROW_MEGABYTES = 50
FENCE = re.compile(r"```\w*\s*")  # left around data that was copied from a chat


class RowTooLarge(UsageError):
    pass


def max_row_bytes() -> int:
    return MAX_ROW_MEGABYTES * 10**6


def check_row_size(num_bytes: int, path: Path, place: str) -> None:
    if num_bytes > max_row_bytes():
        raise RowTooLarge(f"{path}, {place}: over the limit of {MAX_ROW_MEGABYTES} MB for a row. Split it.")


def utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def read_start(path: Path, size: int) -> bytes:
    """The first bytes of a file, after decompression."""
    with _opened(path) as file:
        return file.read(size)


def read_text(path: Path, max_megabytes: int, errors: str = "strict") -> str:
    """The whole text of a file in UTF-8, UTF-16 or UTF-32. Every line ends in a line feed."""
    limit = max_megabytes * 10**6
    if len(read_start(path, limit + 1)) > limit:
        raise UsageError(f"{path} is over the limit of {max_megabytes} MB.")
    return _without_marks("".join(_decoded_lines(path, limit, errors)))


def read_lines(path: Path) -> Iterator[str]:
    """The same text a line at a time, for a file of any size."""
    limit = max_row_bytes()
    for number, line in enumerate(_decoded_lines(path, limit + 1), 1):
        if 4 * len(line) > limit:  # a character has at most four bytes
            check_row_size(utf8_size(line.removesuffix("\n")), path, f"line {number}")
        yield _without_marks(line)


def filled_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each line that holds data, with its number."""
    for number, line in enumerate(lines, 1):
        if line and not line.isspace() and not (line[0] == "`" and FENCE.fullmatch(line)):
            yield number, line


def _decoded_lines(path: Path, max_length: int, errors: str = "strict") -> Iterator[str]:
    num_read = 0
    with _opened(path) as file:
        text = io.TextIOWrapper(file, json.detect_encoding(read_start(path, 4)), errors)
        try:
            while line := text.readline(max_length):
                num_read += 1
                yield line
        except UnicodeDecodeError as error:
            # The decoder fails on a block of bytes, which starts in the next line.
            number = num_read + 1 + error.object.count(b"\n", 0, error.start)
            raise UsageError(f"{path}, line {number}: not UTF-8. Save the file as UTF-8.") from None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file, _decompressed(file, path) as content:
            yield content
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _decompressed(file: io.BufferedReader, path: Path) -> Any:
    """Picks the codec by the first bytes, since a download may be unpacked and keep its name."""
    start = file.peek(10)
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(file)
    if re.match(rb"BZh[1-9]1AY&SY", start):
        return bz2.open(file)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.open(file)
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        return io.BufferedReader(import_pyarrow(path).CompressedInputStream(file, "zstd"))
    return file


def import_pyarrow(path: Path) -> Any:
    """pyarrow, for a file that needs it. It is slow to load, and `make wheels` leaves it out."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise UsageError(f"Reading {path} needs pyarrow. Install it with: pip install pyarrow") from None
    return pyarrow


def _without_marks(text: str) -> str:
    # DOS tools end a file with Ctrl-Z, and files that were joined have a byte order mark at each seam.
    return text.removesuffix("\x1a").replace("\ufeff", "")
