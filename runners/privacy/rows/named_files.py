"""Finds the data and config files that a backend's own code may read, and so may print."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from runners.cell import Backend
from runners.privacy.secrets.values import flag_values

MAX_DATA_FILES = 8
_MAX_CONFIG_BYTES = 1 << 20
_DATA_FILE = re.compile(
    r"(?!requirements|constraints).*\.(jsonl?|ndjson|[ct]sv|txt|arrow|parquet)(\.gz)?", re.I
)
_CONFIG_FILE = re.compile(r".*\.(ya?ml|toml|json|env)")
_FILE_NAME = re.compile(r"[\w./~-]*\.[a-z]+\b")


class NamedFiles:
    """The files that a variable names, or a script's flags, source or config files."""

    def __init__(self, backend: Backend) -> None:
        variables = [*backend.env.values(), *os.environ.values()]
        named = _existing([value for value in variables if _DATA_FILE.fullmatch(value)], [Path.cwd()])
        self.configs: list[str] = []  # their texts
        if script := backend.script:
            folders = script.folder, Path(script.program).parent
            words = [*(value for _, value in flag_values(script.arguments)), *backend.env.values()]
            given = _existing([word.replace("{config}", str(script.folder)) for word in words], folders)
            self.configs = [_text_of(path) for path in given if _CONFIG_FILE.fullmatch(path.name)]
            texts = "\n".join([_text_of(Path(script.program)), *self.configs])
            named = [*given, *_existing(_FILE_NAME.findall(texts), folders), *named]
        files = (file for path in named for file in (_inside(path) if path.is_dir() else [path]))
        data = (file for file in files if _DATA_FILE.fullmatch(file.name) and file.is_file())
        self.data = list(dict.fromkeys(data))[:MAX_DATA_FILES]


def _existing(names: Sequence[str], folders: Iterable[Path]) -> list[Path]:
    paths = (folder / os.path.expanduser(name) for folder in folders for name in dict.fromkeys(names) if name)
    return [path for path in paths if os.path.exists(path)]


def _inside(folder: Path) -> list[Path]:
    with suppress(OSError):
        if not (folder / "config.json").exists():  # a model's vocabulary is no data
            return sorted([*folder.glob("*.*"), *folder.glob("train/*.*")])
    return []


def _text_of(file: Path) -> str:
    with suppress(OSError):
        if file.is_file() and file.stat().st_size <= _MAX_CONFIG_BYTES:
            return file.read_text(errors="replace")
    return ""
