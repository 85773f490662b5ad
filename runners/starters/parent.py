"""A process that imports libraries once and forks a child for each job.

It reads requests and writes replies as JSON lines. When the driver goes away, by whatever
means, the requests end, and it kills all that it started.
"""

import gc
import importlib
import json
import os
import secrets
import select
import shutil
import signal
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from runners import worker
from runners.base.processes import die_with, kill_group
from runners.confinement.process import TEMPORARY
from runners.launch.environment import hide_packages, installed_versions
from runners.launch.gpu import cuda
from runners.provenance import watch
from runners.provenance.inventory import installation_digest

_HANDOVER = "MATRIX_PARENT_HANDOVER"


class Parent:
    def __init__(self) -> None:
        # Libraries print as they load, which would corrupt the replies. So the pipes move to new descriptors,
        # and standard output goes to the log.
        self._requests = os.dup(0)
        self._replies = os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        handover = json.loads(os.environ.pop(_HANDOVER, "{}"))
        self._children: dict[int, int] = dict(handover.get("children", ()))  # pid: request id
        # By pid, the job's spec and the temporary folder that its ranks share, if they make one.
        self._temporary: dict[int, tuple[str, str]] = dict(handover.get("temporary", ()))
        self._unhandled: bytes = handover.get("unhandled", "").encode()
        self._cold: list[str] = handover.get("cold", [])
        self._first_environment = dict(os.environ)
        self._wake_read, self._wake_write = os.pipe()
        os.set_blocking(self._wake_write, False)
        self._tried = set(self._cold)

    def serve(self) -> None:
        signal.set_wakeup_fd(self._wake_write, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._reply(versions=installed_versions(), installation=installation_digest(), cold=self._cold)
        watch.start()
        try:
            while True:
                while b"\n" in self._unhandled:
                    line, _, rest = self._unhandled.partition(b"\n")
                    self._handle(json.loads(line))
                    self._unhandled = rest
                ready, _, _ = select.select([self._requests, self._wake_read], [], [], 1.0)
                if self._wake_read in ready:
                    os.read(self._wake_read, 4096)
                self._reap()
                if self._requests in ready:
                    data = os.read(self._requests, 65536)
                    if not data:
                        return
                    self._unhandled += data
        finally:
            for pid in self._children:
                kill_group(pid)
            for pid in self._children:
                os.waitpid(pid, 0)
                self._release_temporary(pid)

    def _handle(self, request: dict[str, Any]) -> None:
        self._preload(request["preload"])
        if "spec" not in request:
            return
        sys.stdout.flush()
        parent = os.getpid()
        temporary = dict(self._temporary.values()).get(request["spec"])
        if not temporary:
            temporary = os.path.join(tempfile.gettempdir(), f"matrix-{secrets.token_urlsafe(6)}")
        pid = os.fork()
        if pid == 0:
            self._become_job(request, parent, temporary)
        # The child also calls setpgid, so that its group exists whichever process runs first.
        with suppress(OSError):
            os.setpgid(pid, pid)
        self._children[pid] = request["id"]
        self._temporary[pid] = (request["spec"], temporary)
        self._reply(id=request["id"], pid=pid)

    def _preload(self, modules: list[str]) -> None:
        fresh = [name for name in modules if name not in self._tried]
        if not fresh:
            return
        self._tried.update(fresh)
        gc.disable()  # collecting while torch loads costs a second and frees nothing
        for name in fresh:
            try:
                importlib.import_module(name)
            except Exception:  # a job that needs the module will log the same error itself
                traceback.print_exc()
            if cuda.is_initialised():
                self._start_again_without(name)
        # A child's garbage collector skips frozen objects, so their pages stay shared with the parent.
        gc.freeze()
        gc.enable()
        self._reply(reads=watch.seen().without_temporary().model_dump(mode="json"))

    def _start_again_without(self, module: str) -> NoReturn:
        """Replaces this process with a new parent that does not preload `module`, which initialised CUDA.

        A child that is forked after that cannot use a GPU. With exec, the running jobs remain its children.
        """
        handover = {
            "children": list(self._children.items()),
            "temporary": list(self._temporary.items()),
            "unhandled": self._unhandled.decode(),
            "cold": [*self._cold, module],
        }
        sys.stdout.flush()
        os.dup2(self._requests, 0)
        os.dup2(self._replies, 1)
        os.execve(sys.executable, sys.orig_argv, {**self._first_environment, _HANDOVER: json.dumps(handover)})

    def _become_job(self, request: dict[str, Any], parent: int, temporary: str) -> NoReturn:
        code = 1
        try:
            os.setpgid(0, 0)
            die_with(parent)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for descriptor in (self._requests, self._replies, self._wake_read, self._wake_write):
                os.close(descriptor)
            log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.environ.update({**request["env"], TEMPORARY: temporary})
            code = worker.main(Path(request["spec"]))
        except BaseException:
            traceback.print_exc()
        finally:
            with suppress(OSError, ValueError):
                sys.stdout.flush()
                sys.stderr.flush()
            os._exit(code)

    def _reap(self) -> None:
        for pid in list(self._children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                kill_group(pid)  # ends any process that the job left behind
                self._release_temporary(pid)
                self._reply(id=self._children.pop(pid), exit=os.waitstatus_to_exitcode(status))

    def _release_temporary(self, pid: int) -> None:
        _, folder = self._temporary.pop(pid)
        if os.path.isdir(folder) and folder not in dict(self._temporary.values()).values():
            _remove(folder)

    def _reply(self, **message: Any) -> None:
        os.write(self._replies, json.dumps(message).encode() + b"\n")


def _remove(folder: str) -> None:
    """Deletes the folder from a child process, or every later job would count its listing as a read."""
    child = os.fork()
    if child == 0:
        try:
            shutil.rmtree(folder, ignore_errors=True)
        finally:
            os._exit(0)
    os.waitpid(child, 0)


def main() -> None:
    hide_packages()
    with suppress(AttributeError, OSError):
        # Under the default policy, gloo's event thread preempts the thread whose lock it needs and then
        # spins. A thread that wakes under SCHED_BATCH preempts no other.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with suppress(BrokenPipeError):
        Parent().serve()
    os._exit(0)
