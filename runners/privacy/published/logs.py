"""Copies logs from a private folder into `out` as they grow, with their secrets blanked."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runners.privacy.redactor import Redactor

_POLL_SECONDS = 0.2
_BLOCK_BYTES = 1 << 20
_SUFFIXES = (".log", ".out", ".err")  # the last two are submitit's
_WITHOUT_LOGS = ("work", "dump")


@contextmanager
def copying_logs(private: Path, public: Path, redactor: Redactor) -> Iterator[None]:
    copier = _Copier(private, public, redactor)
    has_ended = threading.Event()

    def follow() -> None:
        while not has_ended.wait(_POLL_SECONDS):
            with suppress(OSError):  # the last copy raises it, if it lasts
                copier.copy(is_last=False)

    follower = threading.Thread(target=follow, daemon=True)
    follower.start()
    try:
        yield
    finally:
        has_ended.set()
        follower.join()
        copier.copy(is_last=True)


class _Copier:
    def __init__(self, private: Path, public: Path, redactor: Redactor) -> None:
        self._private = private
        self._public = public
        self._redactor = redactor
        self._copied: dict[Path, int] = {}  # bytes, by log

    def copy(self, is_last: bool) -> None:
        for parent, folders, names in os.walk(self._private):
            folders[:] = [name for name in folders if name not in _WITHOUT_LOGS]
            for log in (Path(parent, name) for name in names if name.endswith(_SUFFIXES)):
                if log.stat().st_size > self._copied.get(log, -1):
                    self._copy_lines(log, is_last)

    def _copy_lines(self, log: Path, is_last: bool) -> None:
        target = self._public / log.relative_to(self._private)
        target.parent.mkdir(parents=True, exist_ok=True)
        with log.open("rb") as source, target.open("ab" if log in self._copied else "wb", 0) as copy:
            source.seek(self._copied.setdefault(log, 0))
            while lines := source.readlines(_BLOCK_BYTES):
                block = b"".join(lines)
                # A line that is still being written may end in half of a secret.
                end = len(block) if is_last else max(block.rfind(b"\n"), block.rfind(b"\r")) + 1
                text = self._redactor.output(block[:end].decode(errors="surrogateescape"))
                copy.write(text.encode(errors="surrogateescape"))
                self._copied[log] += end
                if end < len(block):
                    return
