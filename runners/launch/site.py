"""Where a job runs."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from runners.cell import Backend, Device


@dataclass(frozen=True)
class Site:
    """A job's interpreter, environment and hardware. With no backend: this interpreter, and no engine."""

    device: Device = "cpu"
    device_name: str = ""
    backend: Backend | None = None
    preload: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)  # beyond the device's and the backend's
    gpus: tuple[str, ...] = ()  # on each node, as CUDA_VISIBLE_DEVICES names them
    num_threads: int = 1
    num_nodes: int = 1
    ranks_on_a_node: int | None = None  # a job with more ranks than this runs on several nodes

    @property
    def python(self) -> Path:
        return self.backend.python if self.backend and self.backend.python else Path(sys.executable)

    @property
    def starts_cold(self) -> bool:
        return bool(self.backend and self.backend.patches.before_build)

    def shares_gpus(self, num_ranks: int) -> bool:
        return self.device == "cuda" and num_ranks > len(self.gpus) * self.num_nodes
