"""Lends GPUs to a run's cells, and keeps other runs and the other jobs of a multirun off them."""

import fcntl
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import IO


class GpuLender:
    """A GPU stays locked for as long as any cell of this run uses a share of it. Not thread-safe."""

    def __init__(self, uuids: Sequence[str]) -> None:
        self._used = dict.fromkeys(uuids, Fraction(0))
        self._locks: dict[str, IO[str]] = {}

    def take(self, count: int, share: Fraction) -> tuple[str, ...] | None:
        """Takes a share of each of the `count` least busy GPUs, or returns None.

        It takes all or none, so that two runs cannot deadlock with each holding half of what it needs.
        """
        taken: list[str] = []
        for uuid in sorted(self._used, key=self._used.__getitem__):
            if len(taken) < count and self._used[uuid] + share <= 1 and self._lock(uuid):
                self._used[uuid] += share
                taken.append(uuid)
        if len(taken) == count:
            return tuple(taken)
        self.give_back(taken, share)
        return None

    def give_back(self, uuids: Sequence[str], share: Fraction) -> None:
        for uuid in uuids:
            self._used[uuid] -= share
            if not self._used[uuid]:
                self._locks.pop(uuid).close()

    def _lock(self, uuid: str) -> bool:
        if uuid in self._locks:
            return True
        path = Path(tempfile.gettempdir()) / f"matrix-{uuid.replace('/', '_')}.lock"
        # Creating and opening are separate steps, because in a sticky folder such as /tmp Linux may refuse
        # O_CREAT on a file that another user owns.
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o644))
            path.chmod(0o644)
        file = path.open()
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return False
        self._locks[uuid] = file
        return True
