"""One attempt at a cell: its folders, the time that it has left, and what its stages have made so far."""

import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from runners.cell import Cell, Check
from runners.declared.check_specs import CHECK_SPECS
from runners.execute.caching.cache import Cache
from runners.execute.fitting import sizing
from runners.execute.fitting.placement import Placement
from runners.execute.measurement import Measurement
from runners.execute.sites import engine_site, reference_site
from runners.jobs.specs import BaseJob
from runners.launch.launcher import JobFailed, Launcher
from runners.launch.site import Site
from runners.result import unmeasured


@dataclass(frozen=True)
class Bench:
    """What this machine lends to all attempts at one cell."""

    launcher: Launcher
    cache: Cache
    placement: Placement
    site: Site
    timeout: float | None  # of each attempt


class Attempt:
    """A context manager. On leaving it, the jobs' files go and the cache's entries are released."""

    weights: Path  # the checkpoint that the cell starts from
    reference: Path

    def __init__(self, cell: Cell, folder: Path, bench: Bench) -> None:
        self.planned = cell
        self.described = cell  # as a script is given it; with model=own, once the model is known
        self.cell = cell  # a script's stages replace it with what the script turned out to do
        self.folder = folder  # for the logs
        self.work = folder / "work"
        self.bench = bench
        self.reference_site = reference_site(cell, bench.site)
        self.engine_site = engine_site(cell, bench.site)
        self.measurement = Measurement()
        self.traces: dict[str, Path] = {}  # by the name of the run
        self.first_weights: Path | None = None  # in place of `weights`, if a script drew some itself
        self.unknown_loss: str | None = None
        self.needs_torchrun = False  # a script did not run as a plain process
        self.needs_cuda = False  # it calls CUDA by name, on a CPU
        self.held = ExitStack()
        self._seconds_left = bench.timeout or sizing.default_timeout(cell)

    def __enter__(self) -> Self:
        self.work.mkdir(parents=True)
        if not self.cell.dump:
            self.held.callback(shutil.rmtree, self.work, ignore_errors=True)
        return self

    def __exit__(self, *_error: object) -> None:
        self.held.close()

    @property
    def open_checks(self) -> tuple[Check, ...]:
        """Those that have no result yet."""
        return tuple(check for check in self.cell.runnable if check not in self.measurement.results)

    def launch(self, name: str, job: BaseJob, site: Site, num_ranks: int | None = None) -> None:
        """Runs a job to its end, or raises `JobFailed`. `name` is that of its spec and its logs."""
        logs = [f"{name}.log"]
        if num_ranks:
            prefix = "" if name == "ranks" else f"{name}-"
            logs = [f"{prefix}rank{rank}.log" for rank in range(num_ranks)]
        spec, paths = self.work / f"{name}.json", [self.folder / log for log in logs]
        self._seconds_left -= self.bench.launcher.run(job, spec, site, paths, self._seconds_left)

    def cached(self, kind: str, key: object, job_in: Callable[[Path], BaseJob]) -> Path:
        """The cache's folder for this key. If there is none, the job that `job_in` makes fills a new one."""
        versions = self.bench.launcher.versions(self.reference_site)
        key = key, versions.get("torch"), versions.get("transformers")
        entry = self.bench.cache.entry(
            kind, key, lambda folder: self.launch(kind, job_in(folder), self.reference_site)
        )
        return self.held.enter_context(entry)

    def record_failure(self, failure: JobFailed, checks: Iterable[Check]) -> None:
        """It also ends each check that compares everything, since something was never recorded."""
        comparing_all = [check for check in self.cell.runnable if CHECK_SPECS[check].compares_all]
        self.measurement.add(
            unmeasured([*checks, *comparing_all], failure.status, str(failure), failure.asides)
        )
        self.measurement.failed_log = self.measurement.failed_log or failure.log
