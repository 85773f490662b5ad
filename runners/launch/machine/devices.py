"""What this machine has."""

import os
import platform
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from runners.cell import Device
from runners.launch.cluster import num_allocated_nodes
from runners.launch.machine.memory import available_memory


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    memory: int
    index: int | None = None  # in nvidia-smi's list, which has no MIG slices

    @property
    def selector(self) -> str:
        """The GPU's name in CUDA_VISIBLE_DEVICES.

        The index is preferred, since ZeRO in DeepSpeed 0.18.7 to 0.19.5 crashes on a UUID in that variable.
        """
        return self.uuid if self.index is None else str(self.index)


@dataclass(frozen=True)
class Machine:
    num_cores: int
    memory: int
    cpu_name: str
    gpus: tuple[Gpu, ...]
    num_nodes: int = 1  # in the Slurm allocation; all are assumed to be like this one


def survey_machine() -> Machine:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, int(os.environ.get("SLURM_CPUS_ON_NODE", cores)))
    gpus = visible_gpus(_installed_gpus(), os.environ)
    return Machine(cores, available_memory(), _cpu_name(), gpus, num_allocated_nodes())


def choose_device(asked: str, machine: Machine) -> Device:
    return "cuda" if asked == "cuda" or (asked == "auto" and machine.gpus) else "cpu"


def visible_gpus(installed: Sequence[Gpu], env: Mapping[str, str]) -> tuple[Gpu, ...]:
    """Reads CUDA_VISIBLE_DEVICES as CUDA does: indices or UUID prefixes, up to the first invalid entry."""
    if "CUDA_VISIBLE_DEVICES" not in env:
        return tuple(installed)
    visible: list[Gpu] = []
    for entry in (word.strip() for word in env["CUDA_VISIBLE_DEVICES"].split(",")):
        if entry.isdecimal():
            named = list(installed[int(entry) : int(entry) + 1])
        elif entry.startswith("MIG-") and installed:  # `nvidia-smi --query-gpu` lists no MIG slices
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
        Gpu(uuid, name, int(mib) << 20 if mib.isdecimal() else available_memory(), index)
        for index, (uuid, name, mib) in enumerate(rows)
    ]


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
