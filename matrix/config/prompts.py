"""Reads a user's prompts: a text file with one on each line, or JSON Lines of prompts or messages."""

import json
from pathlib import Path
from typing import Any

from matrix.config.text import read_text
from runners.cell import Message, Prompt
from runners.errors import UsageError

MAX_MEGABYTES = 10
_FORMS = 'Write "text", {"prompt": "text"} or {"messages": [{"role": "user", "content": "text"}]}.'


def read_prompts(path: Path) -> tuple[Prompt, ...]:
    # Not splitlines, which also breaks at characters that JSON allows inside a string.
    lines = [
        (number, line.strip()) for number, line in enumerate(read_text(path, MAX_MEGABYTES).split("\n"), 1)
    ]
    lines = [(number, line) for number, line in lines if line]
    if not lines:
        raise UsageError(f"{path} has no prompts.")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not lines[0][1].startswith(
        ('{"', '[{"')
    ):
        return tuple(line for _, line in lines)
    return tuple(_parse(line, f"{path}, line {number}") for number, line in lines)


def _parse(line: str, place: str) -> Prompt:
    try:
        value = json.loads(line)
        json.dumps(value, ensure_ascii=False).encode()  # refuses half of a surrogate pair
    except (ValueError, RecursionError):
        raise UsageError(f"{place}: not a whole JSON value on one line. {_FORMS}") from None
    if isinstance(value, dict):
        given = [key for key in ("messages", "prompt", "text") if value.get(key) is not None]
        if len(given) > 1:
            raise UsageError(f"{place}: it has both {given[0]} and {given[1]}. Keep one.")
        value = value[given[0]] if given else None
    if isinstance(value, str) and value:
        return value
    if isinstance(value, list) and value and all(map(_is_message, value)):
        return tuple(Message(role=each["role"].strip().lower(), content=each["content"]) for each in value)
    raise UsageError(f"{place}: no prompt found. {_FORMS}")


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))
