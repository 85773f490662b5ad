"""Reads text files as editors, Windows and spreadsheets save them."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runners.errors import UsageError

MAX_ROW_MEGABYTES = 50
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_UNDECODED = re.compile("[\udc80-\udcff]")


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
    """The first bytes of what a file holds, if need be decompressed."""
    with _opened(path) as file:
        return file.read(size)


def read_text(path: Path, max_megabytes: int, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32. Lines end in a line feed, whatever they ended in on disk."""
    data = read_start(path, max_megabytes * 10**6 + 1)
    if len(data) > max_megabytes * 10**6:
        raise UsageError(f"{path} is over the limit of {max_megabytes} MB.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()
    except UnicodeDecodeError as error:
        raise _not_utf8(path, data.count(b"\n", 0, error.start) + 1) from None
    return _without_marks(text)


def read_lines(path: Path) -> Iterator[str]:
    """The same text a line at a time, for a file of any size."""
    limit, number = max_row_bytes(), 0
    encoding = json.detect_encoding(read_start(path, 4))
    try:
        with _opened(path) as file:
            # A strict decoder fails on a whole block, which would not say on which line.
            text = io.TextIOWrapper(file, encoding, "surrogateescape")
            while line := text.readline(limit + 1):
                number += 1
                if line.isascii() and line[-1] == "\n":  # the quick way, for most lines
                    yield line
                    continue
                check_row_size(utf8_size(line.removesuffix("\n")), path, f"line {number}")
                if _UNDECODED.search(line):
                    raise _not_utf8(path, number)
                yield _without_marks(line)
    except UnicodeDecodeError:
        raise _not_utf8(path, number + 1) from None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file, _decompressed(file, path) as content:
            yield content
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _decompressed(file: io.BufferedReader, path: Path) -> Any:
    """By its first bytes, since a download may be unpacked and keep its name."""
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
    """Only for a file that needs it: it is slow to load."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise UsageError(f"Reading {path} needs pyarrow. Install it with: pip install pyarrow") from None
    return pyarrow


def _without_marks(text: str) -> str:
    # DOS tools end a file with Ctrl-Z, and files that were joined have a byte order mark at each seam.
    return text.removesuffix("\x1a").replace("\ufeff", "")


def _not_utf8(path: Path, line: int) -> UsageError:
    return UsageError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.")
