"""Runs small jobs to find out what the driver cannot, since it never imports torch."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from runners.base.records import Record
from runners.cell import Backend
from runners.errors import UsageError
from runners.execute.caching.cache import Cache
from runners.execute.sites import clean_site
from runners.jobs.specs import BaseJob, CudaJob
from runners.launch.launcher import JobFailed, Launcher
from runners.launch.machine.devices import Gpu
from runners.launch.site import Site

_Answer = TypeVar("_Answer", bound=Record)
_TIMEOUT = 600


@dataclass(frozen=True)
class Prober:
    launcher: Launcher
    cache: Cache

    def cached(self, job: BaseJob, depends_on: object, answer: type[_Answer], file: str) -> _Answer:
        site = clean_site([], Site())
        with self.cache.entry(
            "probe", (job, depends_on), lambda folder: self._run(job, folder, site)
        ) as folder:
            return answer.read(folder / file)

    def fresh(self, job: BaseJob, site: Site, answer: type[_Answer], file: str) -> _Answer:
        with tempfile.TemporaryDirectory(prefix="matrix-") as folder:
            self._run(job, Path(folder), site)
            return answer.read(Path(folder) / file)

    def versions(self, backend: Backend) -> dict[str, str]:
        """The backend's package versions. Empty if its interpreter does not start, which its cells report."""
        try:
            return self.launcher.versions(Site(backend=backend))
        except JobFailed:
            return {}

    def require_cuda(self, gpu: Gpu) -> None:
        site = clean_site([], Site("cuda", gpus=(gpu.selector,)))
        with tempfile.TemporaryDirectory(prefix="matrix-") as folder:
            self._run(CudaJob(folder=Path()), Path(folder), site)

    def _run(self, job: BaseJob, folder: Path, site: Site) -> None:
        with tempfile.TemporaryDirectory(prefix="matrix-") as scratch:
            spec, log = Path(scratch) / "loading it.json", Path(scratch) / "log"
            try:
                self.launcher.run(job.but(folder=folder), spec, site, [log], _TIMEOUT)
            except JobFailed as failure:
                raise UsageError(str(failure)) from None
