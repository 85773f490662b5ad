"""torchrun's variables, which a script has in every layout but `single`."""

import os
import traceback
from collections.abc import Mapping
from pathlib import Path

import torch.distributed as dist

from runners.cell import Backend

_OF_ONE_RANK = {
    "RANK": "0",
    "LOCAL_RANK": "0",
    "GROUP_RANK": "0",
    "WORLD_SIZE": "1",
    "LOCAL_WORLD_SIZE": "1",
    # The ranks meet through a file, so nothing listens on this port.
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29500",
}
ADDRESS = "MATRIX_RANK"  # a rank's process id and the folder in which its children offer themselves
_OF_THE_RANK = (
    ADDRESS,
    "CUDA_VISIBLE_DEVICES",
    "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
    "DS_ACCELERATOR",
    "TMPDIR",
)


def set_as_torchrun() -> None:
    """Adds those that are absent."""
    os.environ.setdefault("LOCAL_WORLD_SIZE", os.environ.get("WORLD_SIZE", "1"))
    for name, value in _OF_ONE_RANK.items():
        os.environ.setdefault(name, value)


def of_torchrun() -> dict[str, str]:
    """Those that a plain process lacks."""
    return dict(_OF_ONE_RANK)


def kept_variables(backend: Backend) -> dict[str, str]:
    """What no program of a command may change: its rank's place and devices, and that trackers are off."""
    names = [*_OF_THE_RANK, *(name for name in backend.env if name not in ("PATH", "PYTHONPATH"))]
    return {name: os.environ[name] for name in (*names, *_OF_ONE_RANK) if name in os.environ}


def without_a_launchers(env: Mapping[str, str]) -> dict[str, str]:
    """A job script sets these for its cluster, where its program goes through a launcher."""
    return {name: value for name, value in env.items() if name not in ("GROUP_RANK", "WORLD_SIZE", "RANK")}


def set_as_by_hand() -> None:
    for name in list(os.environ):
        if name in _OF_ONE_RANK or name.startswith("TORCHELASTIC_"):
            del os.environ[name]


def is_for_lack_of_them(error: BaseException) -> bool:
    """Whether it names one of them, or comes from a collective that has no process group."""
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__))
    is_collective = any(file.parent == Path(dist.__file__).parent for file in files)
    return (is_collective and not dist.is_initialized()) or any(name in str(error) for name in _OF_ONE_RANK)
