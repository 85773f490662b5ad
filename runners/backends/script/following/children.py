"""Takes over the Python programs that a command starts, also through a shell.

Each child runs as it is until it imports torch. Then `site/sitecustomize.py` offers it to this process, which
runs it again from its start, while the child waits for the exit code.
"""

import json
import os
import re
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from runners.backends.script.following.programs import Program, Programs
from runners.backends.script.hosting.host import Host
from runners.backends.script.wrapping import RaisedInHook, around
from runners.base.records import write_atomically
from runners.declared.commands import CLUSTER_LAUNCHERS
from runners.errors import UsageError

_SITE = Path(__file__).with_name("site")
_ADDRESS = "MATRIX_RANK"  # this process's id and the folder of its offers, as sitecustomize.py reads them
_LAUNCHER = re.compile(r"torchrun|accelerate|deepspeed|torch\.distributed")
_IGNORED = ("pkill", "killall", "scancel")  # a job script may clear the way with these, and end a real run


class Children:
    def __init__(self, host: Host, programs: Programs, has_model: Callable[[], bool]) -> None:
        self._host, self._programs, self._has_model = host, programs, has_model
        self._folder = host.job.folder / f"children{host.rank}"

    def follow(self) -> None:
        self._folder.mkdir(exist_ok=True)
        os.environ[_ADDRESS] = f"{os.getpid()}:{self._folder}"
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")]))
        os.environ["PATH"] = os.pathsep.join([str(self._stand_ins()), os.environ["PATH"]])
        signal.signal(signal.SIGUSR2, self._on_offer)
        _wait_in_python()

    def _stand_ins(self) -> Path:
        folder = self._folder / "bin"
        folder.mkdir(exist_ok=True)
        refusal = 'echo "matrix starts the ranks itself, so leave out $(basename "$0")" >&2; exit 1'
        for name, line in (
            dict.fromkeys(CLUSTER_LAUNCHERS, refusal) | dict.fromkeys(_IGNORED, "exit 0")
        ).items():
            (folder / name).write_text(f"#!/bin/sh\n{line}\n")
            (folder / name).chmod(0o755)
        return folder

    def _on_offer(self, _signal: int, frame: FrameType | None) -> None:
        for file in sorted(self._folder.glob("*.offer")):
            try:
                offer = json.loads(file.rename(file.with_suffix(".taken")).read_bytes())
            except FileNotFoundError:  # a later signal has seen to it
                continue
            if offer["env"].get("RANK", "0") not in ("0", str(self._host.rank)) and not self._has_model():
                continue  # a rank that the script starts itself. One of ours is in its place, so it may wait
            code = self._run(offer) if self._is_wanted(offer, frame) else None
            write_atomically(file.with_suffix(".answer"), json.dumps(code))

    def _is_wanted(self, offer: dict[str, Any], frame: FrameType | None) -> bool:
        """Not a worker beside a model, nor a server in the background, which would never give way."""
        if self._has_model():
            return False
        is_awaited = bool(frame) and any(
            caller.f_globals.get("__name__") == "subprocess"
            for caller, _ in [*traceback.walk_stack(frame)][:3]
        )
        return is_awaited or offer["is_piped"] or bool(_LAUNCHER.search(" ".join(offer["words"][1:3])))

    def _run(self, offer: dict[str, Any]) -> int:
        if os.path.realpath(offer["prefix"]) != os.path.realpath(sys.prefix):
            python = self._host.view.original(Path(offer["python"]))
            self._host.record(python=python)
            raise RaisedInHook(
                UsageError(f"the command goes on in another interpreter. Add python: {python}")
            )
        words, own = (sys.executable, *offer["words"][1:]), os.environ.get("WORLD_SIZE", "1")
        try:
            program = Program(words=words, env=offer["env"], folder=offer["folder"])
            if "RANK" in program.env and program.env.get("WORLD_SIZE", own) != own:  # the first of its ranks
                self._host.see_asked(per_node=int(program.env["WORLD_SIZE"]))
                self._programs.run_as_ranks(program)
            else:
                self._programs.run(program)
        except SystemExit as end:
            if end.code:  # a shell would go on, and hide the cause
                raise
        return 0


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
