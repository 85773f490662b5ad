"""How much more memory this process and its children may take before something kills them."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class _CgroupNames(NamedTuple):
    """What one version of cgroups calls its figures."""

    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]  # in memory.stat; shared memory and tmpfs are not among them


_NAMES = {
    "cgroup": _CgroupNames(
        ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
    # Beyond memory.high a job is not killed, but without swap it all but stops.
    "cgroup2": _CgroupNames(
        ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file", "slab_reclaimable")
    ),
}
# Each of Slurm's ways to ask for memory, in MiB, and the count that it is multiplied by.
_SLURM_REQUESTS = {
    "SLURM_MEM_PER_NODE": None,
    "SLURM_MEM_PER_CPU": "SLURM_CPUS_ON_NODE",
    "SLURM_MEM_PER_GPU": "SLURM_GPUS_ON_NODE",
}


def available_memory() -> int:
    """In bytes: the least that the machine, any cgroup above this process, or the Slurm job has left."""
    left = [int(psutil.virtual_memory().available), *left_in_cgroups(Path("/proc/self"))]
    # The cgroups may not show Slurm's limit: some clusters enforce it by polling, and a container may hide
    # the job's cgroup.
    if granted := granted_by_slurm(os.environ):
        left.append(granted - _held_by_our_processes())
    return max(0, min(left))


def left_in_cgroups(process: Path) -> Iterator[int]:
    """The bytes left under each cgroup limit of a process, which is given as its folder in /proc."""
    for folder, names in _cgroups(process):
        stat = dict(line.split()[:2] for line in _read(folder / "memory.stat").splitlines())
        reclaimable = sum(int(stat.get(key, 0)) for key in names.reclaimable)
        held = max(0, int(_read(folder / names.usage) or 0) - reclaimable)
        # In cgroup v1, `hierarchical_memory_limit` also covers ancestors that a container cannot see.
        limits = [*(_read(folder / name) for name in names.limits), stat.get("hierarchical_memory_limit", "")]
        yield from (int(limit) - held for limit in limits if limit.isdecimal())


def granted_by_slurm(env: Mapping[str, str]) -> int | None:
    """The bytes that Slurm gave the job on this node. None if unknown, or if it asked for 0 (all)."""
    for request, count in _SLURM_REQUESTS.items():
        mib = env.get(request, "")
        times = env.get(count, "") if count else "1"
        if mib.isdecimal() and times.isdecimal():
            return (int(mib) * int(times) << 20) or None
    return None


def _cgroups(process: Path) -> Iterator[tuple[Path, _CgroupNames]]:
    """The process's cgroups and their ancestors, since Slurm sets the limit some levels above a task."""
    own: dict[str, Path] = {}
    for line in _read(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _read(process / "mountinfo").splitlines():
        place, _, source = line.partition(" - ")
        kind = source.partition(" ")[0]
        if kind not in own or (kind == "cgroup" and "memory" not in source.rpartition(" ")[2].split(",")):
            continue
        # A container may mount only a part of the tree.
        top, mount = (Path(_unescaped(field)) for field in place.split()[3:5])
        if own[kind].is_relative_to(top) and ".." not in (below := own[kind].relative_to(top)).parts:
            yield from ((mount / level, _NAMES[kind]) for level in (below, *below.parents))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:  # not Linux, or a level without the memory controller
        return ""


def _held_by_our_processes() -> int:
    held = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            memory = process.memory_info()
            held += memory.rss - getattr(memory, "shared", 0)
    return held
