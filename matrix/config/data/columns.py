"""Which columns of a row hold its text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from matrix.config.data.fields import CHATS, Fields, read_bare, read_fields
from matrix.config.data.table import BadRow
from runners.declared.prompts import Prompt

# In each, the first that a row has is read.
_QUESTIONS = ("prompt", "instruction", "question", "query", "problem", "input")
_ANSWERS = ("completion", "output", "response", "answer", "chosen", "target", "solution")
_TEXTS = ("text", "content")
_CONTEXTS = ("input", "context")
_STARTS = ("input_ids", *CHATS, *_QUESTIONS, *_TEXTS, "chosen")
_NAME = re.compile(r"([\w.#%/()-]{1,40}( [\w#%/()-]{1,20}){0,2})?|Unnamed: \d+")


def plain_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def is_name(text: object) -> bool:
    """Whether it may be a column's name, rather than data."""
    return bool(_NAME.fullmatch(str(text).strip()))


class Columns:
    """Reads the rows of one file, and remembers which of their columns it has used."""

    def __init__(self, chosen: Sequence[str] = ()) -> None:
        self.chosen = tuple(map(plain_name, chosen))
        self.seen: dict[str, None] = {}
        self.used: dict[str, None] = {}

    def holds_text(self, name: object) -> bool:
        return plain_name(name) in (self.chosen or _STARTS)

    def has_text(self, names: Iterable[object]) -> bool:
        return any(map(self.holds_text, names))

    def ambiguous(self, names: Iterable[object]) -> str:
        """The message for a row or a header in which no column is known to hold the text."""
        names = list(names)[:20]
        if not all(map(is_name, names)):
            return "it has no header that names its text. Name that column text, or pick it with column=NAME."
        listed = ", ".join(filter(None, map(str, names))) or "none"
        if self.chosen:
            return f"it lacks column={','.join(self.chosen)}. Its columns are: {listed}."
        return f"its columns are: {listed}. Pick the text with column=NAME, or with column=PROMPT,ANSWER."

    def prompt(self, row: Any) -> Prompt | None:
        """The prompt that a row makes, or None if the row is empty."""
        if not isinstance(row, dict):
            return read_bare(row)
        values = {plain_name(name): value for name, value in row.items()}
        if not values.keys() >= set(self.chosen) or (values and not self.has_text(values)):
            raise BadRow(self.ambiguous(row))
        fields = Fields(values, self.used)
        self.seen |= dict.fromkeys(filter(is_name, fields.filled))
        return read_fields(fields, *self._pick(fields))

    def _pick(self, fields: Fields) -> tuple[str | None, str | None, str | None]:
        """The columns of the text or the question, of its answer, and of the question's context."""
        if self.chosen:
            return self.chosen[0], fields.first(self.chosen[1:]), None
        main = fields.first(_STARTS)
        answer = fields.first(_ANSWERS)
        if main == "input_ids":
            return main, None, None
        if answer == "completion" and "prompt" in fields.filled:
            return "prompt", answer, None
        if main in CHATS:
            return main, fields.first(["chosen"]), None
        if main in (None, "chosen"):
            return None, answer, None
        if main in _TEXTS:
            return main, None, None
        text = None if answer else fields.first(_TEXTS)
        if (main, text) == ("prompt", "text"):
            raise BadRow(f"it has both prompt and text: {self.ambiguous(fields.filled)}")
        if text:
            return main if main == "prompt" else text, None, None
        if main == "prompt" and not answer and isinstance(fields.values.get("completion"), str):
            answer = "completion"  # an empty one, which is the end token alone
        return main, answer, fields.first([name for name in _CONTEXTS if name != main])
