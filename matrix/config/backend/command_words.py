"""Splits a command that a backend file gives as text or as a list."""

import re
import shlex
from pathlib import Path
from typing import Any

from runners.errors import UsageError


def command_words(typed: Any, file: Path, key: str) -> list[str]:
    if isinstance(typed, list):
        return list(map(str, typed))
    try:
        return shlex.split(re.sub(r"\\\s", " ", str(typed)))
    except ValueError as error:
        raise UsageError(f"{file}: {key}: {error}.") from None
