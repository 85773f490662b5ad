"""Takes over the Python programs that a command starts, also through a shell.

Each child runs as it is until it imports torch. Then `site/sitecustomize.py` offers it to this process, which
runs it again from its start, while the child waits.
"""

import json
import os
import re
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from types import FrameType
from typing import Any, TextIO, cast

from runners.backends.script.following.programs import Program, Programs
from runners.backends.script.following.shell import SITE, prepare_shell
from runners.backends.script.hosting.host import Host
from runners.backends.script.hosting.variables import ADDRESS
from runners.backends.script.passes.watch import PassWatch
from runners.backends.script.wrapping import RaisedInHook, around
from runners.base.records import write_atomically
from runners.errors import UsageError

_LAUNCHER = re.compile(r"torchrun|accelerate|deepspeed|torch\.distributed")
_SERVER = re.compile(r"(?i)(\b|_)(serve|server|vllm|sglang|tensorboard|monitor)(\b|_)")


class Children:
    def __init__(self, host: Host, programs: Programs, watch: PassWatch) -> None:
        self._host, self._programs, self._watch = host, programs, watch
        self._folder = host.job.folder / f"children{host.rank}"

    def follow(self) -> None:
        self._folder.mkdir(exist_ok=True)
        os.environ[ADDRESS] = f"{os.getpid()}:{self._folder}"
        prepare_shell(self._folder / "bin", self._host.view)
        signal.signal(signal.SIGUSR2, self._on_offer)
        _wait_in_python()
        _keep_children_in_reach()

    def _on_offer(self, _signal: int, frame: FrameType | None) -> None:
        for file in sorted(self._folder.glob("*.offer")):
            try:
                offer = json.loads(file.rename(file.with_suffix(".taken")).read_bytes())
            except FileNotFoundError:  # a later signal has seen to it
                continue
            is_peer = offer["env"].get("RANK", "0") not in ("0", str(self._host.rank))
            if is_peer and not self._watch.has_model:
                continue  # a rank that the script starts itself. One of ours is in its place, so it may wait
            printed = self._run(offer) if self._is_wanted(offer, frame) else None
            write_atomically(file.with_suffix(".answer"), json.dumps(printed))

    def _is_wanted(self, offer: dict[str, Any], frame: FrameType | None) -> bool:
        """Not a worker beside a model, nor a server in the background, which would never give way."""
        program = " ".join(os.path.basename(word) for word in offer["words"][1:3])
        if self._watch.has_model or (offer["is_in_background"] and _SERVER.search(program)):
            return False
        callers = [caller for caller, _ in traceback.walk_stack(frame)][:3] if frame else []
        is_awaited = any(caller.f_globals.get("__name__") == "subprocess" for caller in callers)
        return is_awaited or offer["is_piped"] or bool(_LAUNCHER.search(program))

    def _run(self, offer: dict[str, Any]) -> str:
        """Returns what the child is to print, since its caller may read that."""
        if os.path.realpath(offer["prefix"]) != os.path.realpath(sys.prefix):
            python = self._host.view.original(Path(offer["python"]))
            self._host.record(python=python)
            raise RaisedInHook(
                UsageError(f"the command goes on in another interpreter. Add python: {python}")
            )
        program = Program(
            words=(sys.executable, *offer["words"][1:]), env=offer["env"], folder=offer["folder"]
        )
        own_size = os.environ.get("WORLD_SIZE", "1")
        output = _Copying(sys.stdout)
        try:
            with redirect_stdout(cast(TextIO, output)) if offer["is_piped"] else nullcontext():
                if "RANK" in program.env and program.env.get("WORLD_SIZE", own_size) != own_size:
                    self._host.see_asked(per_node=int(program.env["WORLD_SIZE"]))  # the first of its ranks
                    self._programs.run_as_ranks(program)
                else:
                    self._programs.run(program)
        except SystemExit as end:
            if end.code:  # a shell would go on, and hide the cause
                raise
        if not self._watch.passes:  # it only prepared or evaluated a model, and a later program may train
            self._watch.has_model = False
        return "".join(output.texts)


class _Copying:
    """A stream that also keeps what is written to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.texts: list[str] = []

    def write(self, text: str) -> int:
        self.texts.append(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _keep_children_in_reach() -> None:
    """A script may give its child an environment of its own making."""
    address = os.environ[ADDRESS]

    @around("__init__", subprocess.Popen)
    def add_variables(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
        env = os.environ if options.get("env") is None else options["env"]
        if str(SITE) not in (path := env.get("PYTHONPATH", "")) or ADDRESS not in env:
            folders = os.pathsep.join(filter(None, [str(SITE), path]))
            options["env"] = {**env, "PYTHONPATH": folders, ADDRESS: address}
        original(*arguments, **options)


def _wait_in_python() -> None:
    """A signal's handler runs only once Python has control, which neither of these gives back."""
    rank = os.getpid()

    @around("system", os)
    def run_in_shell(_original: Any, command: str) -> int:
        code = subprocess.call(command, shell=True)
        return code << 8 if code >= 0 else -code

    def run_and_exit(original: Callable[..., None], path: Any, words: Any, *env: Any) -> None:
        if os.getpid() != rank:
            original(path, words, *env)
        sys.exit(subprocess.call(words, executable=path, env=env[0] if env else None))

    for name in ("execv", "execve"):
        around(name, os)(run_and_exit)
