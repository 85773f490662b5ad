"""Keeps the cache under its cap. Only a folder that has one of our names and our lock beside it counts."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ENTRY = re.compile(r"(?P<name>[a-z]+-[0-9a-f]{24}-\d+)")
_OVERLAY = re.compile(r"\.?(?P<name>[0-9a-f]{24})(-\w+)?")  # or the draft of one, which a kill left
_Evictable = tuple[float, int, Path, Path]  # last use, size, folder, and the lock that its users share


def evict(entries: Path, overlays: Path | None, max_bytes: int) -> None:
    """Deletes the least recently used folders that nobody holds, down to the cap."""
    found = list(_evictable(entries, _ENTRY, ".build"))
    if overlays:
        found += _evictable(overlays, _OVERLAY, ".lock")
    excess = sum(size for _, size, _, _ in found) - max_bytes
    for _, size, folder, lock_file in sorted(found):
        if excess <= 0:
            return
        with suppress(BlockingIOError), lock_file.open("a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder, ignore_errors=True)
            excess -= size


def _evictable(root: Path, pattern: re.Pattern[str], build_lock: str) -> Iterator[_Evictable]:
    for folder in root.glob("*/"):
        match = pattern.fullmatch(folder.name)
        if not match or folder.is_symlink() or not (root / f"{match['name']}{build_lock}").is_file():
            continue
        with suppress(FileNotFoundError):  # another run evicted it
            yield folder.stat().st_mtime, _size(folder), folder, root / f"{match['name']}.use"


def _size(folder: Path) -> int:
    files = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sum(os.lstat(file).st_size for file in files)
