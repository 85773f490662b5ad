"""The command line in a backend file's `script` or `serve`."""

import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from runners.declared.commands import PLACEHOLDER
from runners.errors import UsageError, unknown


def command_words(typed: Any, file: Path, key: str) -> list[str]:
    """Splits a command that is given as text or as a list."""
    if isinstance(typed, list):
        return list(map(str, typed))
    try:
        return shlex.split(re.sub(r"\\\s", " ", str(typed)))
    except ValueError as error:
        raise UsageError(f"{file}: {key}: {error}.") from None


def check_placeholders(words: Sequence[str], known: Collection[str], file: Path, key: str) -> None:
    for name in PLACEHOLDER.findall(" ".join(words)):
        if name not in known:
            raise UsageError(f"{file}: {key}: {unknown('placeholder', name, known)}")
