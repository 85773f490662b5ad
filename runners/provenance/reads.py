"""What a job took from outside its spec, and how the driver collects that from the jobs that it starts."""

import os
import stat
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from runners.base.records import Record, digest, file_digest

ABSENT = "absent"  # the signature of a file that does not exist
WORKING_FOLDER = "."  # among the variables: a relative path was read
EVERY_VARIABLE = "*"
_MAX_HASHED_BYTES = 1 << 24


class Reads(Record):
    files: dict[str, str] = {}  # the signature of each file or folder, when it was first read
    packages: frozenset[str] = frozenset()  # the paths of the entries of site-packages that it read from
    imports: frozenset[str] = frozenset()  # the top-level modules that it looked for, found or not
    search_path: frozenset[str] = frozenset()  # where it looked
    # Names alone, since a value may be a secret. One that ends in * stands for all that start so.
    variables: frozenset[str] = frozenset()
    users_variables: frozenset[str] = frozenset()  # those that code outside any library asked for
    is_partial: bool = False  # a process ended before it could say what it had read

    def outside(self, *folders: Path) -> "Reads":
        inside = tuple(os.path.join(os.path.abspath(folder), "") for folder in folders)
        files = {path: mark for path, mark in self.files.items() if not f"{path}/".startswith(inside)}
        return self.but(files=files)

    def without_temporary(self) -> "Reads":
        """A temporary file that is gone again was the process's own."""
        temporary = os.path.join(tempfile.gettempdir(), ""), "/dev/shm/"
        files = {
            path: mark
            for path, mark in self.files.items()
            if mark == ABSENT or not path.startswith(temporary) or os.path.lexists(path)
        }
        return self.but(files=files)


def until_crash(done: Path) -> Path:
    """The file with the reads of a job that raised, beside the one that it would have ended with."""
    return done.with_suffix(".partial")


def joined(parts: Collection[Reads]) -> Reads:
    files: dict[str, str] = {}
    for part in parts:
        for path, mark in part.files.items():
            if files.setdefault(path, mark) != mark:
                files[path] = "changed while it was in use"
    names = {
        field: frozenset[str]().union(*(getattr(part, field) for part in parts))
        for field in ("packages", "imports", "search_path", "variables", "users_variables")
    }
    return Reads(files=files, is_partial=any(part.is_partial for part in parts), **names)


def signature(path: str) -> str:
    """A file's hash, or its size and times if it is too large to read again. For a folder, its names."""
    try:
        found = os.stat(path)
        if stat.S_ISDIR(found.st_mode):
            return digest(sorted(set(os.listdir(path)) - {"__pycache__"}))
    except OSError:
        return ABSENT
    if stat.S_ISREG(found.st_mode) and found.st_size <= _MAX_HASHED_BYTES:
        return file_digest(Path(path))
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


_collectors: ContextVar[tuple[list[Reads], ...]] = ContextVar("collectors", default=())


@contextmanager
def collecting() -> Iterator[list[Reads]]:
    """Yields a list that receives the reads of every job that this thread runs within the block."""
    parts: list[Reads] = []
    token = _collectors.set((*_collectors.get(), parts))
    try:
        yield parts
    finally:
        _collectors.reset(token)


def report(reads: Reads) -> None:
    for parts in _collectors.get():
        parts.append(reads)
