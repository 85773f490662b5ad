"""Folders that are built once for their arguments, and shared between cells and runs.

An entry also depends on the code, files and variables that the jobs which built it read. Those are known only
afterwards, so they are stored in the entry and compared before each use.
"""

import fcntl
import functools
import itertools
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
from runners.base.records import digest, file_digest
from runners.execute.caching.eviction import evict
from runners.launch.overlays import overlays_root
from runners.privacy.private import cache_home, delete_abandoned
from runners.provenance.inventory import DEPENDENCIES, Dependencies, Inventory
from runners.provenance.reads import collecting, joined, report

_MANIFEST = "manifest.json"
log = logging.getLogger("matrix")


def open_cache(gib: float, inventory: Inventory | None = None) -> "Cache":
    delete_abandoned()
    return Cache(cache_home() / "matrix", int(gib * (1 << 30)), inventory, overlays_root())


@functools.cache
def own_code_digest() -> str:
    return digest([file_digest(path) for path in sorted(Path(runners.__file__).parent.rglob("*.py"))])


def contents_of(entry: Path) -> dict[str, int]:
    """The checksums of what an entry's job wrote, for the key of another entry that is made from it."""
    checksums = json.loads((entry / _MANIFEST).read_bytes())
    return {name: crc for name, crc in checksums.items() if name != DEPENDENCIES}


class Cache:
    def __init__(
        self, root: Path, max_bytes: int, inventory: Inventory | None = None, overlays: Path | None = None
    ) -> None:
        self.root = root
        self._overlays = overlays  # the folders of `pip`, which count towards the cap
        self._inventory = inventory or Inventory()
        self._max_bytes = max_bytes
        self._verified: set[Path] = set()

    @contextmanager
    def entry(self, kind: str, arguments: Any, build: Callable[[Path], object]) -> Iterator[Path]:
        """The entry's folder, built if need be. No run evicts it while it is held."""
        self.root.mkdir(parents=True, exist_ok=True)
        key = digest(arguments, own_code_digest())
        # An entry that was built from other code is left as it is, since another run may be using it.
        for number in itertools.count():
            folder = self.root / f"{kind}-{key}-{number}"
            with _locked(folder.with_suffix(".use"), fcntl.LOCK_SH):
                with _locked(folder.with_suffix(".build"), fcntl.LOCK_EX):
                    if self._is_outdated(folder):
                        continue
                    if not self._is_whole(folder):
                        self._build(folder, build)
                report(Dependencies.read(folder / DEPENDENCIES).reads)
                os.utime(folder)
                yield folder
                return

    def _is_outdated(self, folder: Path) -> bool:
        try:
            return not self._inventory.is_unchanged(Dependencies.read(folder / DEPENDENCIES))
        except (OSError, ValueError):
            self._verified.discard(folder)
            return False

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
            with collecting() as parts:
                build(folder)
            self._inventory.record(joined(parts).outside(self.root)).write(folder / DEPENDENCIES)
            (folder / _MANIFEST).write_text(json.dumps(_checksums(folder)))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._verified.add(folder)

    def trim(self) -> None:
        evict(self.root, self._overlays, self._max_bytes)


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
