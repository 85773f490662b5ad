"""The driver's handle on a parent process, which imports the libraries once and forks each job."""

import itertools
import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import runners
from runners.base.processes import kill_group
from runners.provenance.reads import Reads

# This script loads `runners` alone, by its path. Putting our site-packages on another interpreter's path
# would replace the engine versions that the interpreter is there to test.
_BOOTSTRAP = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("runners", sys.argv.pop(1))
sys.modules["runners"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["runners"])
importlib.import_module(sys.argv.pop(1)).main()
"""


def python_command(python: Path, module: str) -> list[str]:
    """The command that runs a module's `main` in any interpreter."""
    return [str(python), "-P", "-u", "-c", _BOOTSTRAP, runners.__file__, module]


@dataclass
class Process:
    """The driver's view of one forked job."""

    pid: int | None = None
    exit_code: int | None = None
    lost: bool = False  # its parent died
    # Processes that exited earlier have lower numbers, which helps to find the rank that failed first.
    order: int = 0

    @property
    def running(self) -> bool:
        return self.exit_code is None

    def dump_stacks(self) -> None:
        if self.pid and self.running:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGUSR1)

    def kill(self) -> None:
        if self.pid and self.running:
            kill_group(self.pid)


class ParentClient:
    """One parent process. `changed` guards every `Process`, and is notified when one starts or ends."""

    def __init__(self, python: Path, env: Mapping[str, str], log: Path, changed: threading.Condition) -> None:
        self.log = log
        self.alive = True
        self.versions: dict[str, str] = {}
        self.installation = ""
        self.cold_modules: list[str] = []
        self.started = time.time_ns()
        self.reads = Reads()  # by its imports so far
        self._changed = changed
        self._processes: dict[int, Process] = {}
        self._counter = itertools.count()
        self._sending = threading.Lock()
        with log.open("ab") as stderr:
            self._popen = subprocess.Popen(
                python_command(python, "runners.starters.parent"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=env,
                # In a group of its own the parent gets no Ctrl-C, so the driver can stop everything in order.
                process_group=0,
            )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def preload(self, modules: Sequence[str]) -> None:
        self._send({"preload": modules})

    def start(self, spec: Path, log: Path, env: Mapping[str, str], preload: Sequence[str]) -> Process:
        process = Process()
        with self._changed:
            if not self.alive:
                return Process(exit_code=1, lost=True)
            key = next(self._counter)
            self._processes[key] = process
        self._send({"id": key, "spec": str(spec), "log": str(log), "env": env, "preload": preload})
        return process

    def close(self) -> None:
        assert self._popen.stdin
        with self._sending, suppress(OSError):
            self._popen.stdin.close()
        try:
            self._popen.wait(timeout=1)
        except subprocess.TimeoutExpired:  # a parent that is busy importing does not notice the closed pipe
            self._popen.kill()
        self._listener.join()

    def _send(self, request: dict[str, Any]) -> None:
        assert self._popen.stdin
        # A write fails if the parent has died, and `_listen` reports that.
        with self._sending, suppress(OSError, ValueError):
            self._popen.stdin.write(json.dumps(request).encode() + b"\n")
            self._popen.stdin.flush()

    def _listen(self) -> None:
        assert self._popen.stdout
        with self._popen.stdout as replies:
            for line in replies:
                # Lines that are not JSON are skipped: `sitecustomize` or a .pth file may print before the
                # parent redirects its standard output.
                with self._changed, suppress(json.JSONDecodeError):
                    self._take(json.loads(line))
                    self._changed.notify_all()
        self._popen.wait()
        with self._changed:
            self.alive = False
            for process in self._processes.values():
                process.kill()
                process.exit_code = 1
                process.lost = True
            self._changed.notify_all()

    def _take(self, reply: dict[str, Any]) -> None:
        if "versions" in reply:
            self.installation = reply["installation"]
            self.versions = reply["versions"]
            self.cold_modules = reply["cold"]
        elif "reads" in reply:
            self.reads = Reads.model_validate(reply["reads"])
        elif "pid" in reply:
            self._processes[reply["id"]].pid = reply["pid"]
        else:
            process = self._processes.pop(reply["id"])
            process.exit_code = reply["exit"]
            process.order = next(self._counter)
