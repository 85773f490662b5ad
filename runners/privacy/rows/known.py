"""Finds rows of the user's data in a text, also where they are quoted, escaped, wrapped or cut short."""

import functools
import gzip
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from runners.privacy.harmless import is_own_text
from runners.privacy.rows.named_files import MAX_DATA_FILES
from runners.privacy.secrets.patterns import Span

MAX_CHARACTERS = 4_000_000  # of one file, and of one prompt
_WINDOW = 4  # this many words of a row, in order, give it away
_SHORTEST = 12  # characters
_WORD = re.compile(r"\\[nrt]|((?:\\u[0-9a-f]{4}|\w)+)")


class KnownRows:
    def __init__(self, texts: Iterable[str]) -> None:
        self._marks: set[int] = set()
        for text in texts:
            for spelling in {text, text if text.isascii() else json.dumps(text)}:
                self._add(spelling[:MAX_CHARACTERS])

    def _add(self, text: str) -> None:
        for line in text.splitlines():
            words = [word for word in _WORD.findall(line) if word]
            if len(words) < _WINDOW:
                self._marks.add(_mark(words))
            self._marks.update(_mark([word]) for word in words if _is_telling(word))
        words = [word[:_SHORTEST] for word in _WORD.findall(text) if word]
        self._marks.update(map(hash, zip(*(words[shift:] for shift in range(_WINDOW)), strict=False)))

    def spans(self, text: str) -> Iterator[Span]:
        found = [match for match in _WORD.finditer(text) if match[1]] if self._marks else []
        words = [match[1] for match in found]
        for first in range(len(words)):
            for end in range(first + 1, min(first + _WINDOW, len(words)) + 1):
                if _mark(words[first:end]) in self._marks:
                    start, stop = found[first].start(), found[end - 1].end()
                    if stop - start >= _SHORTEST and not is_own_text(text[start:stop]):
                        yield start, stop


def _mark(words: list[str]) -> int:
    """A hash of the words' starts, since a language without spaces is cut inside a word."""
    return hash(tuple(word[:_SHORTEST] for word in words))


def _is_telling(word: str) -> bool:
    """Whether one word gives a row away, as an id or a sentence without spaces does."""
    return len(word) >= _SHORTEST and not (word.isascii() and word.replace("_", "").isalpha())


def strings_in(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list | tuple):
        for child in data.values() if isinstance(data, dict) else data:
            yield from strings_in(child)


def rows_of(file: Path) -> KnownRows:
    try:
        return _rows_of(file, file.stat().st_mtime_ns)
    except (OSError, EOFError, ValueError, ImportError):  # the script cannot read it either
        return KnownRows([])


@functools.lru_cache(MAX_DATA_FILES)
def _rows_of(file: Path, _changed: int) -> KnownRows:
    if file.suffix.lower() == ".parquet":
        from pyarrow import parquet  # an optional dependency

        batches = parquet.ParquetFile(file).iter_batches(1000)
        return KnownRows(strings_in(next((batch.to_pylist() for batch in batches), [])))
    with (gzip.open if file.suffix.lower() == ".gz" else open)(file, "rb") as stream:
        text = stream.read(MAX_CHARACTERS).decode(errors="replace")
    if "json" in "".join(file.suffixes).lower():
        return KnownRows(_json_strings(text))
    # A field of a table may be printed alone.
    return KnownRows([text, *(re.split(r"[,;\t]", text) if "sv" in "".join(file.suffixes).lower() else [])])


def _json_strings(text: str) -> Iterator[str]:
    """The strings in JSON that may be cut short. A lone mapping with no list is a config, and has none."""
    with suppress(ValueError):
        if isinstance(whole := json.loads(text), dict) and "\n" in text.strip():
            yield from strings_in([value for value in whole.values() if isinstance(value, list)])
            return
    for quoted, colon in re.findall(r'("(?:[^"\\\n]|\\.)*")(\s*:)?', text):
        with suppress(ValueError):
            if not colon:
                yield json.loads(quoted)
