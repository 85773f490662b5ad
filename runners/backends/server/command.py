"""The command line of a server: the backend file's `serve`, with its `options` as flags."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from runners.cell import Backend
from runners.declared.commands import LOOPBACK
from runners.launch.overlays import PROGRAMS

_ENGINES = Path(__file__).parents[3] / ".engines"
LLAMA_CPP = _ENGINES / "llama.cpp"  # `make llama-cpp` installs into it
_MODULES = {"vllm.entrypoints": "vllm", "sglang.launch_server": "sglang"}


def engine_of(backend: Backend) -> str | None:
    """`vllm` or `sglang`, if the command is that server's own, and so takes its flags."""
    assert backend.serve
    for word in backend.serve.words[:3]:
        for module, engine in _MODULES.items():
            if Path(word).name == engine or word.startswith(module):
                return engine
    return None


def unfilled_command(backend: Backend, defaults: Mapping[str, object] | None = None) -> list[str]:
    """The command with its placeholders still in it. It gets those `defaults` that the file does not set."""
    options = dict(defaults or {})
    if engine_of(backend) == "vllm":  # it alone listens on every interface by default
        options["host"] = LOOPBACK
    typed = [*backend.serve_command, *backend.options]
    given = {word.partition("=")[0].lstrip("-").replace("-", "_").removeprefix("no_") for word in typed}
    more = {name: value for name, value in options.items() if name not in given}
    return backend.but(options=backend.options | more).serve_command


def find_program(backend: Backend, made: str | None = None) -> str | None:
    """The backend's own environment comes first, whether or not it is activated.

    `made` is the environment of `make servers` that is tried last.
    """
    assert backend.serve
    python = Path(backend.python or sys.executable)
    folder = backend.serve.folder
    program = os.path.expanduser(backend.serve.words[0].replace("{config}", str(folder)))
    if os.sep in program:
        return shutil.which(str(folder / program))
    if program in ("python", "python3"):
        return str(python)
    installed = LLAMA_CPP / "server" / "bin" if program == "llama-server" else None
    # A PATH in the backend file is there to choose the program.
    chosen = os.environ.get(PROGRAMS), backend.env.get("PATH")
    last = made and _ENGINES / "servers" / made / "bin"
    folders = [*chosen, python.parent, installed, os.environ.get("PATH"), last]
    return shutil.which(program, path=os.pathsep.join(map(str, filter(None, folders))))
