"""Decides when a cell may start, so that the cells that run at once fit the machine."""

import fcntl
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import IO

from runners.launch.machine.devices import Gpu, Machine

# Nothing tells us when another run releases a GPU, so a waiting cell polls. The interval varies by process,
# so that two runs do not keep retrying at the same moment and blocking each other.
_RETRY_SECONDS = 0.2 * (1 + os.getpid() % 7 / 7)


@dataclass(frozen=True)
class Demand:
    num_cores: int
    memory: int
    num_gpus: int
    gpu_share: Fraction = Fraction(1)  # the part of each GPU that the cell takes
    has_threads: bool = False  # one of its jobs shares each operation out among several


class Pool:
    """Lends cores, memory and GPUs in the order asked, so that a large cell is never starved."""

    def __init__(self, machine: Machine, limit_cores: bool = True) -> None:
        self._num_cores = machine.num_cores if limit_cores else float("inf")
        self._memory = machine.memory
        self._gpus = {gpu.uuid: gpu for gpu in machine.gpus}
        self._lender = GpuLender(list(self._gpus))
        self._loans: list[Demand] = []
        self._line: list[object] = []
        self._returned = threading.Condition()

    @contextmanager
    def lend(
        self, demand: Demand, keep_waiting: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[Gpu, ...]]:
        """Waits until the demand can be met, calling `keep_waiting`, which may raise to give up."""
        with self._returned:
            ticket = object()
            self._line.append(ticket)
            try:
                while (uuids := self._take(ticket, demand)) is None:
                    keep_waiting()
                    self._returned.wait(_RETRY_SECONDS)
            finally:
                self._line.remove(ticket)
            self._loans.append(demand)
            self._returned.notify_all()
        try:
            yield tuple(self._gpus[uuid] for uuid in uuids)
        finally:
            with self._returned:
                self._lender.give_back(uuids, demand.gpu_share)
                self._loans.remove(demand)
                self._returned.notify_all()

    def _take(self, ticket: object, demand: Demand) -> tuple[str, ...] | None:
        """The GPUs for the first in line, or None if it must wait. A cell that runs alone always fits."""
        if self._line[0] is not ticket or (self._loans and not self._has_room([*self._loans, demand])):
            return None
        return self._lender.take(demand.num_gpus, demand.gpu_share)

    def _has_room(self, demands: Sequence[Demand]) -> bool:
        # A core is lent twice, since ranks spend about half of their time waiting for each other. But threads
        # wait for each other after every operation, and one that shares its core holds up all the rest.
        times_lent = 1 if any(demand.has_threads for demand in demands) else 2
        has_cores = sum(demand.num_cores for demand in demands) <= times_lent * self._num_cores
        return has_cores and sum(demand.memory for demand in demands) <= self._memory


class GpuLender:
    """Lends shares of GPUs, and locks other runs out of a GPU while any share is lent. Not thread-safe."""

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
