"""What this machine has, and who is using it."""

import os
import platform
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from runners.launch.cluster import num_allocated_nodes
from runners.launch.gpu_locks import hold_gpus


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    memory: int


@dataclass(frozen=True)
class Machine:
    num_cores: int
    memory: int
    cpu_name: str
    gpus: tuple[Gpu, ...]
    num_nodes: int = 1  # like this one, in the allocation


def survey_machine() -> Machine:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, int(os.environ.get("SLURM_CPUS_ON_NODE", cores)))
    gpus = visible_gpus(_installed_gpus(), os.environ)
    return Machine(cores, _available_memory(), _cpu_name(), gpus, num_allocated_nodes())


def visible_gpus(installed: Sequence[Gpu], env: Mapping[str, str]) -> tuple[Gpu, ...]:
    """As CUDA reads its variable: indices or UUID prefixes, up to the first entry that names nothing."""
    if "CUDA_VISIBLE_DEVICES" not in env:
        return tuple(installed)
    visible: list[Gpu] = []
    for entry in (word.strip() for word in env["CUDA_VISIBLE_DEVICES"].split(",")):
        if entry.isdecimal():
            named = list(installed[int(entry) : int(entry) + 1])
        elif entry.startswith("MIG-") and installed:  # a slice, which the query does not list
            named = [Gpu(entry, f"{installed[0].name} (MIG)", installed[0].memory)]
        else:
            named = [gpu for gpu in installed if entry and gpu.uuid.startswith(entry)]
        if len(named) != 1 or named[0] in visible:
            break
        visible += named
    return tuple(visible)


def _installed_gpus() -> list[Gpu]:
    query = ["nvidia-smi", "--query-gpu=uuid,name,memory.total", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        return []
    rows = [[field.strip() for field in line.split(",")] for line in listing.splitlines() if line]
    # GPUs that share the host's memory report none of their own.
    return [
        Gpu(uuid, name, int(mib) << 20 if mib.isdecimal() else _available_memory())
        for uuid, name, mib in rows
    ]


def _available_memory() -> int:
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(available)


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


@dataclass(frozen=True)
class Demand:
    num_cores: int
    memory: int
    num_gpus: int


class Pool:
    """Lends cores, memory and GPUs in the order asked, so that a large cell is never starved."""

    def __init__(self, machine: Machine, limit_cores: bool = True) -> None:
        # Ranks wait on each other about half of the time.
        self._cores = 2 * machine.num_cores if limit_cores else float("inf")
        self._memory = machine.memory
        self._uuids = [gpu.uuid for gpu in machine.gpus]
        self._num_gpus = len(machine.gpus)
        self._num_loans = 0
        self._line: list[object] = []
        self._returned = threading.Condition()

    @contextmanager
    def lend(
        self, demand: Demand, keep_waiting: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[str, ...]]:
        """Gives the UUIDs of the GPUs. `keep_waiting` may raise while another run holds them."""
        with self._returned:
            self._line.append(ticket := object())
            self._returned.wait_for(lambda: self._line[0] is ticket and self._fits(demand))
            self._line.pop(0)
            self._book(demand, 1)
        try:
            with hold_gpus(self._uuids, demand.num_gpus, keep_waiting) as uuids:
                yield uuids
        finally:
            with self._returned:
                self._book(demand, -1)

    def _fits(self, demand: Demand) -> bool:
        has_room = demand.num_cores <= self._cores and demand.memory <= self._memory
        return demand.num_gpus <= self._num_gpus and (has_room or self._num_loans == 0)

    def _book(self, demand: Demand, sign: int) -> None:
        self._cores -= sign * demand.num_cores
        self._memory -= sign * demand.memory
        self._num_gpus -= sign * demand.num_gpus
        self._num_loans += sign
        self._returned.notify_all()
