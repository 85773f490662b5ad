"""Finds config files by name, among the user's folders and the shipped ones."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

from matrix.config.files.paths import CONF
from runners.errors import UsageError, unknown

GROUPS = ("sweep", "model", "dtype", "layout", "backend", "input")
_SUFFIXES = (".yaml", ".yml")
log = logging.getLogger("matrix")


class Catalog:
    def __init__(self, config_dirs: Sequence[Path] = ()) -> None:
        self.config_dirs = tuple(folder for folder in config_dirs if folder.resolve() != CONF)
        self._files = {group: self._list(group) for group in (*GROUPS, "")}
        self._announce = functools.cache(log.warning)

    def _list(self, group: str) -> dict[str, list[Path]]:
        """Each name's files, the user's first."""
        found: dict[str, list[Path]] = {}
        for folder in (*self.config_dirs, CONF):
            for path in sorted((folder / group).glob("*")):
                if path.suffix.lower() in _SUFFIXES and not path.name.startswith("."):
                    found.setdefault(path.stem.lower(), []).append(path)
        return found

    def names(self, group: str) -> list[str]:
        return sorted(self._files[group])

    def name_of(self, group: str, typed: str) -> str | None:
        name = typed.strip().lower()
        name = name.rpartition(".")[0] if name.endswith(_SUFFIXES) else name
        return name if name in self._files[group] else None

    def require(self, group: str, typed: str) -> str:
        if name := self.name_of(group, typed):
            return name
        hint = ""
        if misplaced := self._files[""].get(typed.strip().lower()):
            hint = f"Move {misplaced[0]} into {misplaced[0].parent / group}."
        raise unknown(group, typed, self.names(group), hint)

    def files(self, group: str, name: str) -> list[Path]:
        """The file that is used for this name, followed by the files of the same name that it overrides."""
        paths = self._files[group][name]
        if paths[1:] and paths[0].parent == paths[1].parent:
            raise UsageError(f"{paths[0]} and {paths[1].name} have the same name. Remove one.")
        if paths[1:]:
            hidden = "the shipped one" if CONF in paths[1].parents else paths[1]
            self._announce("Using %s in place of %s.", paths[0], hidden)
        return paths

    def file(self, group: str, name: str) -> Path:
        return self.files(group, name)[0]
