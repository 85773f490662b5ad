"""Blanks secrets and rows of data in a text."""

import base64
import functools
import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import quote, unquote

from pydantic_core import to_json

from runners.cell import Cell
from runners.privacy.harmless import SHORTEST_SECRET, is_own_text, is_path
from runners.privacy.rows.known import KnownRows, rows_of, strings_in
from runners.privacy.rows.named_files import NamedFiles
from runners.privacy.rows.unknown import quoted_text_spans, token_id_spans
from runners.privacy.secrets.declared import declared, reference_to, references
from runners.privacy.secrets.patterns import BLANK, Span, blank, secret_spans
from runners.privacy.secrets.values import Labels, backend_values, command_values, secrets_in

_TELLING_START = 12  # characters. A message that is cut short may end in the start of a secret

SpanFinder = Callable[[str], Iterator[Span]]


class Redactor:
    def __init__(
        self, labels: Labels, rows: Sequence[KnownRows] = (), forms: Sequence[SpanFinder] = ()
    ) -> None:
        self.labels = labels
        self._finders = [*(known.spans for known in rows), *forms]
        self._values = _compiled(tuple(labels.items()))
        self._filled = {
            value: reference_to(name) for name, value in declared().filled.items() if not is_own_text(value)
        }

    def secrets(self, text: str) -> str:
        return self._values(text)

    def whole(self, value: str) -> str:
        """Redacts one value of a config. One that a variable gave whole is replaced however short it is."""
        return self._filled.get(value) or self.secrets(value)

    def output(self, text: str) -> str:
        """Redacts what a job printed, which may also quote the data."""
        text = self.secrets(text)
        return blank(text, [span for find in self._finders for span in find(text)])


class _SecretBlanker:
    def __init__(self, labels: Sequence[tuple[str, str]]) -> None:
        self._labels = {spelling: label for value, label in labels for spelling in _spellings(value)}
        self._labels |= labels
        whole = sorted(self._labels, key=len, reverse=True)
        starts = {value[:_TELLING_START] for value, _ in labels if re.match(r"[\w+=-]{13}", value)}
        cut = [rf"{re.escape(start)}[\w+/=-]*" for start in starts if not is_own_text(start)]
        self._pattern = re.compile("|".join([*map(_pattern_of, whole), *cut]) or "(?!)")
        # Most of a result is the same short strings as the last one's.
        self._remembered = functools.lru_cache(4096)(self._replace)

    def __call__(self, text: str) -> str:
        return self._remembered(text) if len(text) < 1000 else self._replace(text)

    def _replace(self, text: str) -> str:
        text = self._pattern.sub(lambda match: self._labels.get(match[0], BLANK), text)
        return blank(text, list(secret_spans(text)))


_compiled = functools.lru_cache(64)(_SecretBlanker)


def _pattern_of(value: str) -> str:
    """The pattern of a value. A short one matches only as a word of its own, and not inside a fraction."""
    escaped = re.escape(value)
    return escaped if len(value) >= SHORTEST_SECRET else rf"(?<![\w.]){escaped}(?!\w|\.\d)"


def _in_base64(value: str) -> Iterator[str]:
    """The characters that depend on the value alone, for each place that it can have in a group of bytes."""
    raw = value.encode(errors="replace")
    for skipped in range(3):
        groups = raw[skipped:][: (len(raw) - skipped) // 3 * 3]
        yield from (encode(groups).decode() for encode in (base64.b64encode, base64.urlsafe_b64encode))


def _spellings(value: str) -> Iterator[str]:
    """The value as Python, JSON, a URL, base64 and the name of a row of `vary` write it."""
    escaped = repr(value)[1:-1], json.dumps(value)[1:-1], quote(value, safe="", errors="replace")
    encoded = () if is_path(value) else _in_base64(value)
    for spelling in {*escaped, *encoded, unquote(value), " ".join(value.split()), value.lower()} - {value}:
        if len(spelling) >= SHORTEST_SECRET and not is_own_text(spelling):
            yield spelling


def redact_message(text: str) -> str:
    """Redacts one of the driver's own messages."""
    return Redactor(command_values(public=" ".join(sys.argv))).secrets(text)


def redactor_of(cell: Cell) -> Redactor:
    cells = [cell, cell.twin] if cell.twin else [cell]
    backends = [backend for one in cells for backend in (one.backend, one.sampler) if backend]
    labels = command_values(public=" ".join(vars(cell.axes).values()))
    rows: list[KnownRows] = []
    for backend in backends:
        labels |= backend_values(backend)
        if cell.runnable:
            files = NamedFiles(backend)
            labels |= dict.fromkeys(secrets_in("\n".join(files.configs)), BLANK)
            rows += map(rows_of, files.data)
    # Also where `env` or a flag holds it, a value keeps the reference that gave it.
    labels |= references()
    if cell.input.prompts:
        rows.append(_prompt_rows(to_json(cell.input.prompts)))
    forms: list[SpanFinder] = []
    if any(backend.script for backend in backends):
        forms = [token_id_spans, quoted_text_spans]
    elif cell.input.prompts:
        forms = [token_id_spans]
    return Redactor(labels, rows, forms)


@functools.lru_cache(8)
def _prompt_rows(prompts: bytes) -> KnownRows:
    return KnownRows(strings_in(json.loads(prompts)))
