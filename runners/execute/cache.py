"""Folders that are built once for their arguments, and shared between cells and runs."""

import fcntl
import functools
import json
import logging
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import runners
from runners.records import digest, file_digest

_MANIFEST = "manifest.json"
log = logging.getLogger("matrix")


def default_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "matrix"


def open_cache(gib: float) -> "Cache":
    return Cache(default_root(), int(gib * (1 << 30)))


@functools.cache
def own_code_digest() -> str:
    return digest([file_digest(path) for path in sorted(Path(runners.__file__).parent.rglob("*.py"))])


class Cache:
    def __init__(self, root: Path, max_bytes: int) -> None:
        self._root = root
        self._max_bytes = max_bytes
        self._verified: set[Path] = set()

    @contextmanager
    def entry(self, kind: str, arguments: Any, build: Callable[[Path], object]) -> Iterator[Path]:
        """The entry's folder, built if need be. No run evicts it while it is held."""
        self._root.mkdir(parents=True, exist_ok=True)
        folder = self._root / f"{kind}-{digest(arguments, own_code_digest())}"
        with _locked(folder.with_suffix(".use"), fcntl.LOCK_SH):
            with _locked(folder.with_suffix(".build"), fcntl.LOCK_EX):
                if not self._is_whole(folder):
                    self._build(folder, build)
            os.utime(folder)
            yield folder

    def _is_whole(self, folder: Path) -> bool:
        if not (folder / _MANIFEST).exists():
            return False
        if folder not in self._verified:
            with suppress(OSError, ValueError):
                if json.loads((folder / _MANIFEST).read_bytes()) == _checksums(folder):
                    self._verified.add(folder)
        if folder not in self._verified:
            log.warning("The cache entry %s is damaged; building it again.", folder)
        return folder in self._verified

    def _build(self, folder: Path, build: Callable[[Path], object]) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            build(folder)
            (folder / _MANIFEST).write_text(json.dumps(_checksums(folder)))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._verified.add(folder)

    def trim(self) -> None:
        """Evict the least recently used entries that nobody holds, down to the cap."""
        entries = []
        for folder in self._root.glob("*/"):
            with suppress(FileNotFoundError):  # another run evicted it
                size = sum(file.stat().st_size for file in folder.iterdir())
                entries.append((folder.stat().st_mtime, size, folder))
        excess = sum(size for _, size, _ in entries) - self._max_bytes
        for _, size, folder in sorted(entries):
            if excess <= 0:
                return
            with (
                suppress(BlockingIOError),
                _locked(folder.with_suffix(".use"), fcntl.LOCK_EX | fcntl.LOCK_NB),
            ):
                shutil.rmtree(folder, ignore_errors=True)
                excess -= size


@contextmanager
def _locked(path: Path, mode: int) -> Iterator[IO[str]]:
    with path.open("a+") as file:
        fcntl.flock(file, mode)
        yield file


def _checksums(folder: Path) -> dict[str, int]:
    sums = {}
    for path in folder.iterdir():
        if path.name != _MANIFEST:
            sums[path.name] = 0
            with path.open("rb") as file:
                while block := file.read(1 << 22):
                    sums[path.name] = zlib.crc32(block, sums[path.name])
    return sums
