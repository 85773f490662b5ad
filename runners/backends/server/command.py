"""The command line of a server: the backend file's `serve`, with its `options` as flags."""

import os
import shutil
import sys
from pathlib import Path

from runners.cell import Backend
from runners.declared.commands import LOOPBACK
from runners.launch.overlays import PROGRAMS

# `make llama-cpp` installs into this folder.
LLAMA_CPP = Path(__file__).parents[3] / ".engines" / "llama.cpp"


def unfilled_command(backend: Backend) -> list[str]:
    """The command with its placeholders still in it."""
    words = backend.serve_command
    # vLLM alone listens on every interface by default.
    is_vllm = any(Path(word).name == "vllm" or word.startswith("vllm.entrypoints") for word in words[:3])
    if is_vllm and not any(word.partition("=")[0] == "--host" for word in words):
        words += ["--host", LOOPBACK]
    return words


def find_program(backend: Backend) -> str | None:
    """The backend's own environment comes first, whether or not it is activated."""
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
    folders = [*chosen, python.parent, installed, os.environ.get("PATH")]
    return shutil.which(program, path=os.pathsep.join(map(str, filter(None, folders))))
