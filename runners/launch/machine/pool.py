"""Decides when a cell may start, so that the cells that run at once fit the machine."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction

from runners.launch.machine.devices import Gpu, Machine
from runners.launch.machine.gpu_locks import GpuLender

# Nothing tells us when another run releases a GPU, so a waiting cell polls. The interval varies by process,
# so that two runs do not keep retrying at the same moment and blocking each other.
_RETRY_SECONDS = 0.2 * (1 + os.getpid() % 7 / 7)


@dataclass(frozen=True)
class Demand:
    num_cores: int
    memory: int
    num_gpus: int
    gpu_share: Fraction = Fraction(1)  # the part of each GPU that the cell takes


class Pool:
    """Lends cores, memory and GPUs in the order asked, so that a large cell is never starved."""

    def __init__(self, machine: Machine, limit_cores: bool = True) -> None:
        # Each core is lent twice, since ranks spend about half of their time waiting for each other.
        self._cores = 2 * machine.num_cores if limit_cores else float("inf")
        self._memory = machine.memory
        self._gpus = {gpu.uuid: gpu for gpu in machine.gpus}
        self._lender = GpuLender(list(self._gpus))
        self._num_loans = 0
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
            self._book(demand, 1)
        try:
            yield tuple(self._gpus[uuid] for uuid in uuids)
        finally:
            with self._returned:
                self._lender.give_back(uuids, demand.gpu_share)
                self._book(demand, -1)

    def _take(self, ticket: object, demand: Demand) -> tuple[str, ...] | None:
        """The GPUs for the first in line, or None if it must wait. A cell that runs alone always fits."""
        has_room = demand.num_cores <= self._cores and demand.memory <= self._memory
        if self._line[0] is not ticket or (self._num_loans and not has_room):
            return None
        return self._lender.take(demand.num_gpus, demand.gpu_share)

    def _book(self, demand: Demand, sign: int) -> None:
        self._cores -= sign * demand.num_cores
        self._memory -= sign * demand.memory
        self._num_loans += sign
        self._returned.notify_all()
