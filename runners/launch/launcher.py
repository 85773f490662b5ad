"""Runs a job as one or more processes, and says which failed first and why."""

import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from runners.base.processes import describe_exit
from runners.errors import UsageError
from runners.jobs.outputs import Crash, crash_file, done_file
from runners.jobs.specs import BaseJob
from runners.launch.client import ParentClient, Process
from runners.launch.cluster import running_on_nodes, share_out
from runners.launch.environment import job_environment
from runners.launch.overlays import PROGRAMS, PipFailed, overlay
from runners.launch.site import Site
from runners.provenance.inventory import Inventory
from runners.provenance.reads import Reads, report, until_crash
from runners.result import Status

_GRACE_SECONDS = 0.3  # for the other ranks to end by themselves, once one has failed
_SIGNAL_SECONDS = 1.5  # for a signal to arrive and take effect
_ENDED_FROM_OUTSIDE = (-signal.SIGTERM, -signal.SIGHUP)  # exit codes


class JobFailed(Exception):
    """A job crashed or ran out of time. `log` is that of the process which is to blame."""

    def __init__(self, status: Status, reason: str, log: Path | None = None, asides: tuple[str, ...] = ()):
        super().__init__(reason)
        self.status = status
        self.log = log
        self.asides = asides  # the parts of the reason that differ between failures with one cause


class Stopped(Exception):
    """The run is ending; the job has no verdict."""


class Launcher:
    """Runs jobs for any number of threads. It keeps one warm parent for each interpreter and environment."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._parents: dict[tuple[object, ...], ParentClient] = {}
        self._logs = tempfile.TemporaryDirectory(prefix="matrix-")
        self._stopped = False
        self._installing = threading.Lock()
        self._overlays: dict[object, Path | str] = {}  # the folder, or why there is none
        self._held_overlays = ExitStack()
        self.inventory = Inventory()  # made before any parent, so that it knows what changed under one

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._logs.cleanup()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        for parent in list(self._parents.values()):
            parent.close()
        self._held_overlays.close()

    def close_engines(self) -> None:
        """Ends the parents that hold an engine, and lets go of their `pip`. Call it while no job runs."""
        for key in [key for key in self._parents if key[-1]]:
            self._parents.pop(key).close()
        self._overlays.clear()
        self._held_overlays.close()

    def renew(self, on_reads: Callable[[Reads], None]) -> None:
        """For another run: ends each parent whose imports have changed. Call it while no job runs."""
        self.inventory = Inventory(on_reads)
        self._overlays.clear()  # a failed install is tried again
        for key, parent in list(self._parents.items()):
            if self.inventory.has_changed_since(parent.reads, parent.started):
                self._parents.pop(key).close()

    @property
    def is_stopped(self) -> bool:
        return self._stopped

    def warm_up(self, site: Site) -> None:
        # The cells report a failed `pip`.
        with suppress(JobFailed):
            if not site.starts_cold:
                self._parent(site).preload(site.preload)

    def versions(self, site: Site) -> dict[str, str]:
        return self._started_parent(site).versions

    def installation(self, site: Site) -> str:
        """A digest of all that is installed in the site's interpreter."""
        return self._started_parent(site).installation

    def _started_parent(self, site: Site) -> ParentClient:
        parent = self._parent(site)
        with self._changed:
            self._changed.wait_for(lambda: parent.versions or not parent.alive)
        if not parent.versions:
            raise self._lost(parent)
        return parent

    def cold_modules(self, site: Site) -> list[str]:
        """The modules that the parent cannot preload because they initialise CUDA. Each job imports them."""
        return [name for name in site.preload if name in self._parent(site).cold_modules]

    def raise_if_stopped(self) -> None:
        if self._stopped:
            raise Stopped

    def run(self, job: BaseJob, spec: Path, site: Site, logs: Sequence[Path], timeout: float) -> float:
        """Runs one process for each log. Returns the seconds they took, not counting a parent's imports."""
        job.write(spec)
        shares = share_out(len(logs), site.ranks_on_a_node or len(logs), site.num_nodes)
        try:
            if len(shares) > 1:
                seconds = self._run_across_nodes(spec, site, logs, timeout, shares)
            else:
                seconds = self._run_here(spec, site, logs, timeout)
        finally:
            for rank in range(len(logs)):
                reads = _reads_of(done_file(spec, rank))
                self.inventory.on_reads(reads)
                report(reads)
        for rank, log in enumerate(logs):
            if not done_file(spec, rank).exists():
                raise JobFailed(Status.ERROR, f"{spec.stem}: process {rank} ended without finishing", log)
        return seconds

    def _run_here(self, spec: Path, site: Site, logs: Sequence[Path], timeout: float) -> float:
        parent = self._parent(site)
        preload = () if site.starts_cold else site.preload
        envs = [_rank_env(site, rank, len(logs)) for rank in range(len(logs))]
        processes = [parent.start(spec, log, env, preload) for log, env in zip(logs, envs, strict=True)]
        with self._changed:
            self._changed.wait_for(lambda: all(process.pid or process.lost for process in processes))
            start = time.monotonic()
            in_time = self._changed.wait_for(lambda: self._stopped or _is_decided(processes), timeout)
            if not in_time:
                for process in processes:
                    process.dump_stacks()
            self._changed.wait_for(lambda: _have_ended(processes), _GRACE_SECONDS)
            failed = {rank: process for rank, process in enumerate(processes) if process.exit_code}
            for process in processes:
                process.kill()
            self._changed.wait_for(lambda: _have_ended(processes))
            if any(process.lost or process.exit_code in _ENDED_FROM_OUTSIDE for process in processes):
                # A scheduler that ends the whole job may signal the ranks before the driver. Wait for the
                # driver's own signal, so that their deaths are not recorded as errors of the cell.
                self._changed.wait_for(lambda: self._stopped, _SIGNAL_SECONDS)
        if not any(process.exit_code for process in processes):
            return time.monotonic() - start
        self.raise_if_stopped()
        if any(process.lost for process in processes):
            raise self._lost(parent)
        raise _first_failure(spec, failed, logs) if in_time else _out_of_time(spec, logs)

    def _run_across_nodes(
        self, spec: Path, site: Site, logs: Sequence[Path], timeout: float, shares: tuple[int, ...]
    ) -> float:
        env = job_environment(site.device, site.backend, site.env, spans_nodes=True)
        env |= self._overlay_environment(site)
        log = logs[0].with_name(f"{spec.stem}-nodes.log")
        start = time.monotonic()
        try:
            with running_on_nodes(spec, logs, shares, site.python, env, log) as srun:
                while srun.poll() is None:
                    self.raise_if_stopped()
                    if time.monotonic() - start > timeout:
                        srun.send_signal(signal.SIGUSR1)  # srun passes it on, and the ranks dump their stacks
                        time.sleep(_SIGNAL_SECONDS)
                        raise _out_of_time(spec, logs)
                    time.sleep(0.1)
            if srun.returncode == 0:
                return time.monotonic() - start
            failure = JobFailed(Status.ERROR, f"{spec.stem}: a node failed; {log.name} says how", log)
        except UsageError as error:  # Slurm's commands do not work here. That fails this cell alone
            failure = JobFailed(Status.ERROR, str(error), logs[0])
        time.sleep(_SIGNAL_SECONDS)
        self.raise_if_stopped()
        crashed = {rank: Process() for rank in range(len(logs)) if crash_file(spec, rank).exists()}
        raise _first_failure(spec, crashed, logs) if crashed else failure

    def _overlay_environment(self, site: Site) -> dict[str, str]:
        """Puts the backend's `pip` first on the search path. A failed install is tried once in a run."""
        if not (site.backend and site.backend.pip):
            return {}
        pip = site.backend.pip
        env = site.backend.env
        key = (site.python, pip, tuple(env.items()))
        with self._installing:
            if key not in self._overlays:
                installed = self.installation(replace(site, device="cpu", backend=site.backend.but(pip=())))
                try:
                    self._overlays[key] = overlay(site.python, pip, installed, env, self._held_overlays)
                except PipFailed as failure:
                    self.raise_if_stopped()
                    self._overlays[key] = f"pip could not install {', '.join(pip)}: {failure}"
        found = self._overlays[key]
        if isinstance(found, str):
            raise JobFailed(Status.ERROR, found)
        folders = [str(found), env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))]
        return {"PYTHONPATH": os.pathsep.join(filter(None, folders)), PROGRAMS: str(found / "bin")}

    def _parent(self, site: Site) -> ParentClient:
        env = job_environment(site.device, site.backend, site.env) | self._overlay_environment(site)
        key = (site.python, tuple(sorted(env.items())), site.starts_cold, site.backend is not None)
        with self._changed:
            self.raise_if_stopped()
            if key not in self._parents or not self._parents[key].alive:
                log = Path(self._logs.name) / f"parent{time.monotonic_ns()}.log"
                self._parents[key] = ParentClient(site.python, {**os.environ, **env}, log, self._changed)
            return self._parents[key]

    def _lost(self, parent: ParentClient) -> Exception:
        if self._stopped:
            return Stopped()
        if parent.versions:
            return JobFailed(Status.ERROR, "the process that forks the jobs died", parent.log)
        last_line = parent.log.read_text(errors="replace").strip().rpartition("\n")[2]
        return JobFailed(Status.ERROR, f"the interpreter could not start a job: {last_line}", parent.log)


def _reads_of(done: Path) -> Reads:
    written = next(filter(Path.exists, (done, until_crash(done))), None)
    return Reads.read(written) if written else Reads(is_partial=True)


def _rank_env(site: Site, rank: int, num_ranks: int) -> dict[str, str]:
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(num_ranks),
        "LOCAL_WORLD_SIZE": str(num_ranks),
        "MATRIX_THREADS": str(max(1, site.num_threads // num_ranks)),
        "CUDA_VISIBLE_DEVICES": ",".join(site.gpus),
    }


def _out_of_time(spec: Path, logs: Sequence[Path]) -> JobFailed:
    reason = f"{spec.stem} ran out of time; the logs hold the stacks, and timeout= sets the limit"
    return JobFailed(Status.TIMEOUT, reason, logs[0])


def _is_decided(processes: Sequence[Process]) -> bool:
    return any(process.exit_code for process in processes) or _have_ended(processes)


def _have_ended(processes: Sequence[Process]) -> bool:
    return not any(process.running for process in processes)


def _first_failure(spec: Path, failed: dict[int, Process], logs: Sequence[Path]) -> JobFailed:
    """Picks the rank whose failure caused the others.

    A rank that died with no exception, as from SIGKILL, is blamed first, since its peers then raise on their
    broken connections. Otherwise the earliest exception is blamed.
    """
    crashes = {rank: Crash.read(path) for rank in failed if (path := crash_file(spec, rank)).exists()}
    silent = [rank for rank in failed if rank not in crashes]
    # gloo aborts a rank whose peer is gone, so an abort explains less than any exception.
    causes = [rank for rank in silent if failed[rank].exit_code != -signal.SIGABRT or not crashes]
    if causes:
        rank = min(causes, key=lambda rank: failed[rank].order)
        message = describe_exit(failed[rank].exit_code or 0)
    else:
        rank = min(crashes, key=lambda rank: crashes[rank].time)
        message = crashes[rank].message
        if crashes[rank].is_unjudged:
            return JobFailed(Status.UNJUDGED, message, logs[rank])
        if crashes[rank].is_usage_error:
            return JobFailed(Status.ERROR, message, logs[rank])
    asides = (f", rank {rank}",) if len(logs) > 1 else ()
    return JobFailed(Status.ERROR, f"{spec.stem}{''.join(asides)}: {message}", logs[rank], asides)
