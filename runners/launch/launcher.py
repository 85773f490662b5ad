"""Runs a job as one or more processes, and says which failed first and why."""

import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runners.cell import Backend, Device
from runners.jobs import BaseJob, Crash
from runners.launch.client import ParentClient, Process
from runners.result import Status
from runners.worker import crash_file, done_file

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_COMMON_ENV = {
    "OMP_NUM_THREADS": "1",  # a process with threads cannot fork safely
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
}
_DEVICE_ENV = {
    # Megatron takes its final norm and Adam from these packages whenever they import, and they need CUDA.
    "cpu": {
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "MATRIX_HIDDEN_PACKAGES": "transformer_engine apex",
    },
    "cuda": {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "NCCL_SOCKET_IFNAME": _LOOPBACK, "DS_ACCELERATOR": "cuda"},
}
# transformers imports DeepSpeed wherever it finds it, and no engine may touch the reference.
_CLEAN_ENV = {"MATRIX_HIDDEN_PACKAGES": "deepspeed megatron transformer_engine apex"}
_GRACE_SECONDS = 0.3


class JobFailed(Exception):
    def __init__(self, status: Status, reason: str, log: Path | None = None, by_user: bool = False) -> None:
        super().__init__(reason)
        self.status, self.log, self.by_user = status, log, by_user


class Stopped(Exception):
    """The run is ending; the job has no verdict."""


@dataclass(frozen=True)
class Site:
    """Where a job runs. Without a backend: in this interpreter, in a process that no engine has touched."""

    device: Device = "cpu"
    device_name: str = ""
    backend: Backend | None = None
    preload: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()
    num_threads: int = 1

    @property
    def starts_cold(self) -> bool:
        return self.device == "cuda" or bool(self.backend and self.backend.patches.before_build)


class Launcher:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._parents: dict[object, ParentClient] = {}
        self._logs = tempfile.TemporaryDirectory(prefix="matrix-")
        self._stopped = False

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._logs.cleanup()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        for parent in self._parents.values():
            parent.close()

    def warm_up(self, site: Site) -> None:
        if not site.starts_cold:
            self._parent(site).preload(site.preload)

    def versions(self, site: Site) -> dict[str, str]:
        parent = self._parent(site)
        with self._changed:
            self._changed.wait_for(lambda: parent.versions or not parent.alive)
        if not parent.versions:
            raise self._lost(parent)
        return parent.versions

    def run(self, job: BaseJob, spec: Path, site: Site, logs: Sequence[Path], timeout: float) -> float:
        """Run one process for each log. Returns the seconds they took, not counting a parent's imports."""
        job.write(spec)
        parent = self._parent(site)
        preload = () if site.starts_cold else site.preload
        processes = [
            parent.start(spec, log, _rank_env(site, rank, len(logs)), preload)
            for rank, log in enumerate(logs)
        ]
        with self._changed:
            self._changed.wait_for(lambda: all(each.pid or each.lost for each in processes))
            start = time.monotonic()
            in_time = self._changed.wait_for(lambda: self._stopped or _is_decided(processes), timeout)
            if not in_time:
                for process in processes:
                    process.dump_stacks()
            self._changed.wait_for(lambda: not any(each.running for each in processes), _GRACE_SECONDS)
            failed = [rank for rank, process in enumerate(processes) if process.exit_code]
            for process in processes:
                process.kill()
            self._changed.wait_for(lambda: not any(each.running for each in processes))
        if not any(process.exit_code for process in processes):
            if early := [rank for rank in range(len(logs)) if not done_file(spec, rank).exists()]:
                raise JobFailed(
                    Status.ERROR, f"{spec.stem}: process {early[0]} ended without finishing", logs[early[0]]
                )
            return time.monotonic() - start
        if self._stopped:
            raise Stopped
        if any(process.lost for process in processes):
            raise self._lost(parent)
        if not in_time:
            reason = f"{spec.stem} ran out of time; the logs hold the stacks, and timeout= sets the limit"
            raise JobFailed(Status.TIMEOUT, reason, logs[0])
        raise _first_failure(spec, {rank: processes[rank] for rank in failed}, logs)

    def _parent(self, site: Site) -> ParentClient:
        backend = site.backend
        python = backend.python if backend and backend.python else Path(sys.executable)
        env = {**_COMMON_ENV, **_DEVICE_ENV[site.device], **(backend.env if backend else _CLEAN_ENV)}
        key = (python, tuple(sorted(env.items())), site.starts_cold, backend is None)
        with self._changed:
            if self._stopped:
                raise Stopped
            if key not in self._parents or not self._parents[key].alive:
                log = Path(self._logs.name) / f"parent{time.monotonic_ns()}.log"
                self._parents[key] = ParentClient(python, {**os.environ, **env}, log, self._changed)
            return self._parents[key]

    def _lost(self, parent: ParentClient) -> Exception:
        if self._stopped:
            return Stopped()
        if parent.versions:
            return JobFailed(Status.ERROR, "the process that forks the jobs died", parent.log)
        last_line = parent.log.read_text(errors="replace").strip().rpartition("\n")[2]
        return JobFailed(Status.ERROR, f"the interpreter could not start a job: {last_line}", parent.log)


def _rank_env(site: Site, rank: int, num_ranks: int) -> dict[str, str]:
    env = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": num_ranks,
        "LOCAL_WORLD_SIZE": num_ranks,
        "MATRIX_THREADS": max(1, site.num_threads // num_ranks),
        "CUDA_VISIBLE_DEVICES": ",".join(site.gpus),
    }
    return {name: str(value) for name, value in env.items()}


def _is_decided(processes: Sequence[Process]) -> bool:
    return any(each.exit_code for each in processes) or not any(each.running for each in processes)


def _first_failure(spec: Path, failed: dict[int, Process], logs: Sequence[Path]) -> JobFailed:
    """A rank that died without a word came before its peers' broken pipes; else the earliest exception did."""
    crashes = {rank: Crash.read(path) for rank in failed if (path := crash_file(spec, rank)).exists()}
    silent = [rank for rank in failed if rank not in crashes]
    # gloo aborts a rank whose peer is gone, so an abort explains less than any exception.
    causes = [rank for rank in silent if failed[rank].exit_code != -signal.SIGABRT or not crashes]
    if causes:
        rank = min(causes, key=lambda rank: failed[rank].order)
        message, by_user = _describe_exit(failed[rank].exit_code or 0), False
    else:
        rank = min(crashes, key=lambda rank: crashes[rank].time)
        message, by_user = crashes[rank].message, crashes[rank].is_usage_error
    who = spec.stem if len(logs) == 1 else f"{spec.stem}, rank {rank}"
    return JobFailed(Status.ERROR, message if by_user else f"{who}: {message}", logs[rank], by_user)


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "killed by SIGKILL, as when the machine runs out of memory"
    return f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
