"""The user's private folder in the cache. It has all that must not reach `out`, even if the run is killed."""

import fcntl
import functools
import hmac
import os
import re
import secrets
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from runners.base.records import digest

POINTER = "folder.txt"  # in `out`, it names a private folder that is kept
_KEY_BYTES = 32


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()


def _root() -> Path:
    root = cache_home() / f"matrix-private-{os.getuid()}"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    return root


def keyed_digest(*values: Any) -> str:
    """A digest against which nobody who lacks the user's key can test a guess of the values."""
    return hmac.new(_key(cache_home()), digest(*values).encode(), "sha256").hexdigest()[:24]


@functools.cache
def _key(_cache: Path) -> bytes:
    with (_root() / "key").open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(secrets.token_bytes(max(0, _KEY_BYTES - file.seek(0, os.SEEK_END))))
        file.seek(0)
        return file.read()


@contextmanager
def private_folder() -> Iterator[Path]:
    """A new folder that every node can reach. It is deleted after the block, unless it is kept."""
    folder = _root() / uuid.uuid4().hex
    with folder.with_suffix(".lock").open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            folder.mkdir()
            yield folder
        finally:
            _delete_unless_kept(folder)


def keep(inner: Path, public: Path) -> None:
    """Keeps the private folder that is or holds `inner`, for as long as the folder `public` names it."""
    public.mkdir(parents=True, exist_ok=True)
    (public / POINTER).write_bytes(os.fsencode(inner))
    _lock_of(inner).write_bytes(os.fsencode((public / POINTER).absolute()))


def release(inner: Path) -> None:
    """Undoes `keep`."""
    Path(os.fsdecode(_lock_of(inner).read_bytes())).unlink(missing_ok=True)


def _lock_of(inner: Path) -> Path:
    """The lock file of the private folder that holds `inner`. It names the pointer that keeps the folder."""
    return _root() / f"{inner.relative_to(_root()).parts[0]}.lock"


def delete_abandoned() -> None:
    """Deletes the folders that killed runs left, and those that are no longer kept."""
    for folder in _root().glob("*/"):
        if re.fullmatch(r"[0-9a-f]{32}", folder.name):
            with suppress(OSError), folder.with_suffix(".lock").open("r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _delete_unless_kept(folder)


def _delete_unless_kept(folder: Path) -> None:
    lock = folder.with_suffix(".lock")
    with suppress(OSError):
        if Path(os.fsdecode(lock.read_bytes())).read_bytes().startswith(os.fsencode(folder)):
            return
    shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        lock.unlink(missing_ok=True)
