"""A server's process: started on loopback, waited for, and stopped with all its children."""

import functools
import ipaddress
import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import psutil

from runners.backends.server.output import Output
from runners.base.processes import describe_exit, die_with
from runners.declared.commands import LOOPBACK
from runners.errors import UsageError

# A server that saw these would take itself for one of our ranks.
_OURS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")
# Without its host variable, each server finds its own address by a socket to a public one.
_PRIVATE = {"VLLM_HOST_IP": LOOPBACK, "SGLANG_HOST_IP": LOOPBACK, "VLLM_NO_USAGE_STATS": "1"}
_GRACE_SECONDS = 5


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


class ServerProcess:
    """It stays in the job's process group, so it also ends when the job is killed and cannot call `stop`."""

    def __init__(
        self,
        command: Sequence[str],
        folder: os.PathLike[str],
        variables: Mapping[str, str] | None = None,
        output: Output | None = None,
    ) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_OURS)}
        inherited = _PRIVATE | inherited | dict(variables or {})
        # The server may be from another environment than this job, and compiles with that one's `ninja`.
        programs, path = os.path.dirname(command[0]), os.environ.get("PATH", os.defpath).split(os.pathsep)
        inherited["PATH"] = os.pathsep.join(path if programs in path else [programs, *path])
        # SGLang calls its own port as it starts.
        direct = [inherited.get("no_proxy") or inherited.get("NO_PROXY"), LOOPBACK, "localhost"]
        inherited["no_proxy"] = inherited["NO_PROXY"] = ",".join(filter(None, direct))
        try:
            self._process = subprocess.Popen(
                command,
                cwd=folder,
                env=inherited,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                preexec_fn=functools.partial(die_with, os.getpid()),
            )
        except OSError as error:
            raise UsageError(f"the server could not start: {command[0]}: {error.strerror}") from None
        self._family = {psutil.Process(self._process.pid)}
        self.output = output or Output()
        self._copier = threading.Thread(target=self.output.follow, args=[self._process.stdout], daemon=True)
        self._copier.start()

    def wait_until(self, is_ready: Callable[[], bool], port: int, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while True:
            has_answered = is_ready()
            self._require_loopback(port)
            if has_answered:
                self.output.exceptions.clear()  # it has got over those
                return
            self.raise_if_dead("before it was ready", patience=0.1)
            if time.monotonic() > deadline:
                raise UsageError(
                    f"the server stalled: it was not ready on its port after {timeout:g} s. "
                    + (self.output.raised or "If it is only slow, raise server_timeout in the backend file.")
                )

    def raise_if_dead(self, when: str, patience: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            code = self._process.wait(patience)
            self._copier.join(1)
            # SGLang ends itself with SIGKILL after an exception, which would read as a lack of memory.
            how = "" if self.output.raised else f": {describe_exit(code)}"
            said = filter(None, [f"the server died {when}{how}", self.output.last_words])
            raise UsageError(". ".join(said)) from None

    def stop(self) -> None:
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for process in self._living():
                with suppress(psutil.Error):
                    end(process)
            deadline = time.monotonic() + _GRACE_SECONDS
            while self._living() and time.monotonic() < deadline:
                time.sleep(0.02)
        self._process.poll()
        self._copier.join(1)

    def _living(self) -> list[psutil.Process]:
        """Children are remembered, since one whose parent has died can no longer be found."""
        living = []
        for process in list(self._family):
            with suppress(psutil.Error):
                self._family.update(process.children(recursive=True))
        for process in self._family:
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    living.append(process)
        return living

    def _require_loopback(self, port: int) -> None:
        for process in self._living():
            with suppress(psutil.Error):
                # psutil 6 renamed the method.
                connections = (getattr(process, "net_connections", None) or process.connections)("tcp")
                addresses = [found.laddr for found in connections if found.status == psutil.CONN_LISTEN]
                for host in [address.ip for address in addresses if address.port == port]:
                    if not ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback:
                        raise UsageError(
                            f"the server listened on {host}, where other machines can reach it, "
                            f"and was stopped. Give it the host {LOOPBACK} in `serve`."
                        )
