"""Reads text files as editors, Windows and spreadsheets save them."""

import codecs
from pathlib import Path

from runners.errors import UsageError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, max_megabytes: int, fallback_encoding: str | None = None) -> str:
    """Lines end in a line feed, whatever they ended in on disk."""
    try:
        with path.open("rb") as file:
            data = file.read(max_megabytes * 10**6 + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > max_megabytes * 10**6:
        raise UsageError(f"{path} is over the limit of {max_megabytes} MB.")
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        if not fallback_encoding:
            line = data.count(b"\n", 0, error.start) + 1
            raise UsageError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.") from None
        text = data.decode(fallback_encoding, errors="replace")
    # DOS tools end a file with Ctrl-Z.
    return text.removesuffix("\x1a").replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if b"\0" in data[:2]:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"
