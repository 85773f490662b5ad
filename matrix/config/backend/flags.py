"""Turns the words of a command line into a mapping from each flag to its value."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from runners.errors import UsageError

_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")
# A word processor turns `--` into a dash, and `-lr` lacks one. Neither may pass for the value of a flag.
_BROKEN_FLAG = re.compile("[-\u2010-\u2015\u2212]+[A-Za-z]")
_LIST_OF_FLAGS = re.compile(r"\$\{?\w*(ARGS|OPTIONS|OPTS|FLAGS)\w*(\[[@*]\])?\}?", re.IGNORECASE)


class Word(NamedTuple):
    text: str
    is_conditional: bool = False

    @property
    def is_flag(self) -> bool:
        return bool(re.match(r"--[A-Za-z]", self.text))


def split_words(word: Word) -> list[Word]:
    """Splits a string that holds a flag and its value, or many flags, as scripts and lists often do."""
    if not re.search(r"(^|\s)(--[A-Za-z]|\$)", word.text):
        return [word]
    return [word._replace(text=part.strip("'\"")) for part in word.text.split() if part != "\\"]


def as_mapping(words: Iterable[Word], path: Path) -> dict[str, Any]:
    """Each flag's value: true if it has none, a list if it has several. Of repeats, the last counts."""
    flags: dict[str, list[str]] = {}
    values: list[str] | None = None
    for word in words:
        if word.is_flag:
            name, equals, value = word.text.partition("=")
            flags.pop(name, None)
            values = flags[name] = [value] if equals else []
        elif values != [] and _LIST_OF_FLAGS.fullmatch(word.text):
            raise UsageError(f"{path}: the file does not say what {word.text} holds. Write its flags out.")
        elif values is None or _BROKEN_FLAG.match(word.text):
            raise UsageError(f"{path}: {word.text[:60]!r} is not a flag. Write flags as `--name value`.")
        else:
            values.append(word.text)
    typed = {name: list(map(scalar, texts)) or [True] for name, texts in flags.items()}
    return {name: scalars if len(scalars) > 1 else scalars[0] for name, scalars in typed.items()}


def scalar(text: str) -> Any:
    if _NUMBER.fullmatch(text) and len(text) < 100:
        return float(text) if set(text) & set(".eE") else int(text)
    return {"true": True, "false": False}.get(text.lower(), text)
