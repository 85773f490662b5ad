"""Refuses the writes that Python can see, before the kernel does, so that each is known by its path.

Where the kernel can confine nothing, this is all that protects the user's files.
"""

import errno
import fcntl
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from runners.confinement.journal import Event, Journal, WriteRefused
from runners.confinement.places import Places

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
# For each audit event, the positions of its paths, each with the position of its `dir_fd`.
_CHANGES_ENTRY = {
    "os.mkdir": ((0, 2),),
    "os.remove": ((0, 1),),
    "os.rmdir": ((0, 1),),
    "os.rename": ((0, 2), (1, 3)),
    "os.link": ((1, 3),),
    "os.symlink": ((1, 2),),
}
# These follow a link to its target, and have no `dir_fd` where None stands.
_CHANGES_FILE = {
    "os.chmod": 2,
    "os.chown": 3,
    "os.utime": 3,
    "os.truncate": None,
    "os.setxattr": None,
    "os.removexattr": None,
}


class Guard:
    def __init__(self, places: Places, journal: Journal) -> None:
        self.places = places
        self._journal = journal

    def start(self) -> None:
        sys.addaudithook(self._on_event)

    def check(self, path: Any, keeps_content: bool = False) -> None:
        """Raises if the file that `path` leads to may not be written."""
        if isinstance(path, str | bytes | os.PathLike):
            self._make_own(_entry(path, -1), keeps_content)
            self._require(_target(path))

    def _make_own(self, link: Path, keeps_content: bool) -> None:
        """A script's own folders have links to the user's files. One that it writes to becomes a copy."""
        if (
            link.is_symlink()
            and self.places.allows(link)
            and not self.places.allows(original := _target(link))
        ):
            if not original.is_file():
                return
            link.unlink(missing_ok=True)
            if keeps_content:
                shutil.copyfile(original, link)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & _WRITES:
            self.check(arguments[0], keeps_content=not arguments[2] & os.O_TRUNC)
        elif event in _CHANGES_FILE and not isinstance(arguments[0], int):
            position = _CHANGES_FILE[event]
            self._require(_target(arguments[0], arguments[position] if position else -1))
        elif event in _CHANGES_ENTRY:
            for position, folder in _CHANGES_ENTRY[event]:
                self._check_entry(event, _entry(arguments[position], arguments[folder]))
            if event == "os.link" and not self.places.allows(_target(arguments[0], arguments[2])):
                # The file could be changed under its new name. On this error, callers make a copy.
                raise OSError(errno.EXDEV, os.strerror(errno.EXDEV), arguments[0])

    def _check_entry(self, event: str, path: Path) -> None:
        """Checks a change to a folder's entry. One that would change nothing gets its usual error."""
        if event == "os.mkdir" and os.path.lexists(path):
            return
        if event in ("os.remove", "os.rmdir") and not (self.places.allows(path) or os.path.lexists(path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        self._require(path)

    def _require(self, path: Path) -> None:
        if self.places.allows(path):
            return
        if "__pycache__" not in path.parts:  # numba tries there first, and does without
            self._journal.add(Event(kind="refused", path=bytes(path).decode(errors="replace")))
        raise WriteRefused(errno.EACCES, "matrix lets a script write only in its own folders", str(path))


def _target(path: Any, dir_fd: int = -1) -> Path:
    return Path(os.path.realpath(os.path.join(_folder_of(dir_fd), os.fsdecode(path))))


def _entry(path: Any, dir_fd: int) -> Path:
    """The absolute path, with every link resolved but the last."""
    given = Path(os.fsdecode(path))
    return _target(given, dir_fd) if given.name == ".." else _target(given.parent, dir_fd) / given.name


def _folder_of(dir_fd: int) -> str:
    if dir_fd < 0:
        return os.curdir
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(dir_fd, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return f"/proc/self/fd/{dir_fd}"
