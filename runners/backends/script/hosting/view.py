"""The scratch folder as a view of the user's: the same relative paths, and no way to change their files.

Folders are made anew and files are links, which the guard replaces with copies when they are written to.
"""

import fcntl
import os
import re
import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path

from runners.confinement.places import entries, real
from runners.declared.commands import VIEW_DEPTH, Script

_MAX_ENTRIES = 2000  # the folders beyond that are linked whole, so nothing can be written in them
_MAX_COPIED_BYTES = 1 << 20
# A shell writes to these past the guard.
_LOG = re.compile(r".*\.(log|out|err)")
_TRAINERS_CHECKPOINT = re.compile(r"checkpoint-\d+")


class View:
    def __init__(self, script: Script, scratch: Path, is_enforced: bool) -> None:
        """Unless the kernel keeps native code from writing through a link, small files are copied."""
        self.is_enforced = is_enforced
        self._script, self._theirs = script, real(script.folder)
        self.scratch = real(scratch)
        levels = min(VIEW_DEPTH, len(self._theirs.parents)) - 1
        self._their_top, self._top = self._theirs, self.scratch
        for _ in range(levels):
            self._their_top, self._top = self._their_top.parent, self._top.parent

    def make(self) -> None:
        """The first rank that gets here makes it for all."""
        self.scratch.mkdir(parents=True, exist_ok=True)
        with (self._top.parent / f"{self._top.name}.lock").open("a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not lock.seek(0, os.SEEK_END):
                self._mirror()
                lock.write("made")

    def original(self, path: Path) -> Path:
        """The user's path that one in the view stands for, whether or not it exists. Any other stays."""
        return self._their_top / path.relative_to(self._top) if path.is_relative_to(self._top) else path

    def shown(self, path: Path) -> Path | None:
        """Where the view has a file of the user's in a folder that can be written to."""
        path = real(path.parent) / path.name
        if not path.is_relative_to(self._their_top):
            return None
        inside = self._top / path.relative_to(self._their_top)
        return inside if real(inside.parent) == inside.parent and os.path.lexists(inside) else None

    def _mirror(self) -> None:
        for above in self.scratch.parents:
            if (
                above.is_relative_to(self._top)
                and len(found := _listing(self.original(above))) < _MAX_ENTRIES
            ):
                for entry in found:
                    with suppress(FileExistsError):
                        (above / entry.name).symlink_to(entry)
        room, waiting = _MAX_ENTRIES, deque([(self.scratch, self._top_entries())])
        while waiting:
            folder, found = waiting.popleft()
            for entry in found:
                inner = _listing(entry) if _is_worth_opening(entry) else None
                if inner is not None and len(inner) <= room:
                    room -= len(inner)
                    (folder / entry.name).mkdir()
                    waiting.append((folder / entry.name, inner))
                else:
                    self._link(entry, folder / entry.name)

    def _link(self, original: Path, place: Path) -> None:
        is_log = bool(_LOG.fullmatch(original.name)) and os.path.isfile(original)
        is_exposed = is_log or (not self.is_enforced and os.path.isfile(original))
        if is_exposed and original.stat().st_size <= _MAX_COPIED_BYTES and os.access(original, os.R_OK):
            shutil.copy(original, place)
        elif not is_log:
            place.symlink_to(original)

    def _top_entries(self) -> list[Path]:
        """A Trainer that writes to its working folder would resume from a checkpoint that lay there."""
        named = " ".join(self._script.arguments)
        found = _listing(self._theirs)
        return [path for path in found if not _TRAINERS_CHECKPOINT.fullmatch(path.name) or path.name in named]


def _listing(folder: Path) -> list[Path]:
    try:
        return sorted(entries(folder))
    except OSError:
        return []


def _is_worth_opening(path: Path) -> bool:
    if path.name.startswith((".", "__pycache__")) or path.is_symlink() or not os.path.isdir(path):
        return False
    return os.access(path, os.R_OK) and not os.path.lexists(path / "pyvenv.cfg")
