"""Reads text files as editors, Windows and spreadsheets save them."""

import io
import json
from pathlib import Path

from runners.errors import UsageError


def read_text(path: Path, max_megabytes: int, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32. Lines end in a line feed, whatever they ended in on disk."""
    try:
        with path.open("rb") as file:
            data = file.read(max_megabytes * 10**6 + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > max_megabytes * 10**6:
        raise UsageError(f"{path} is over the limit of {max_megabytes} MB.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.") from None
    # DOS tools end a file with Ctrl-Z, and files that were joined have a byte order mark at each seam.
    return text.removesuffix("\x1a").replace("\ufeff", "")
