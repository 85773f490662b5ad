"""Reads text files as editors, Windows and spreadsheets save them."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from runners.errors import UsageError

MAX_LINE_MEGABYTES = 50
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_text(path: Path, max_megabytes: int, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32. Lines end in a line feed, whatever they ended in on disk."""
    try:
        with _open(path) as file:
            data = file.read(max_megabytes * 10**6 + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise _unreadable(path, error) from None
    if len(data) > max_megabytes * 10**6:
        raise UsageError(f"{path} is over the limit of {max_megabytes} MB.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()
    except UnicodeDecodeError as error:
        raise _not_utf8(path, data.count(b"\n", 0, error.start) + 1) from None
    return _without_marks(text)


def read_lines(path: Path) -> Iterator[str]:
    """The same text a line at a time, for a file of any size."""
    limit, number = MAX_LINE_MEGABYTES * 10**6, 0
    try:
        with _open(path) as file:
            encoding = json.detect_encoding(file.read(4))
            file.seek(0)
            # A strict decoder fails on a whole block, which would not say on which line.
            text = io.TextIOWrapper(file, encoding, "surrogateescape")
            while line := text.readline(limit):
                number += 1
                if len(line) == limit:
                    raise UsageError(f"{path}, line {number}: over the limit of {MAX_LINE_MEGABYTES} MB.")
                if line.isascii() and line[-1] == "\n":  # the quick way, for most lines
                    yield line
                elif _UNDECODED.search(line):
                    raise _not_utf8(path, number)
                else:
                    yield _without_marks(line)
    except UnicodeDecodeError:
        raise _not_utf8(path, number + 1) from None
    except (OSError, EOFError, zlib.error) as error:
        raise _unreadable(path, error) from None


def _open(path: Path) -> gzip.GzipFile | io.BufferedReader:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _without_marks(text: str) -> str:
    # DOS tools end a file with Ctrl-Z, and files that were joined have a byte order mark at each seam.
    return text.removesuffix("\x1a").replace("\ufeff", "")


def _unreadable(path: Path, error: Exception) -> UsageError:
    return UsageError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.")


def _not_utf8(path: Path, line: int) -> UsageError:
    return UsageError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.")
