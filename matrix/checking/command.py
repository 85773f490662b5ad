"""Reads a launch command as it was typed: its variables, its words and its interpreter."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from runners.declared.commands import CLUSTER_LAUNCHERS, is_python
from runners.errors import UsageError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_WITH_TORCH = "import importlib.util, sys; importlib.util.find_spec('torch') and print(sys.executable)"
_SHELLS = re.compile(r"[|&;<>$`*]")


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    env: dict[str, str]
    python: Path | None  # if it is not ours


def read_command(typed: Sequence[str]) -> Command:
    words = list(typed)
    if len(words) == 1 and " " in words[0] and not os.path.exists(words[0]):  # all of it in quotes
        words = ["sh", "-c", words[0]] if _SHELLS.search(words[0]) else _split(words[0])
    env = {}
    while words and (words[0] in ("env", "nohup", "time") or _ASSIGNMENT.fullmatch(words[0])):
        if assignment := _ASSIGNMENT.fullmatch(words.pop(0)):
            env[assignment[1]] = assignment[2]
    env.pop("CUDA_VISIBLE_DEVICES", None)  # matrix gives each rank its device
    if not words:
        raise UsageError("Give your launch command after --, as in: -- torchrun --nproc-per-node 8 train.py")
    program = words[0]
    if Path(program).name in CLUSTER_LAUNCHERS:
        raise UsageError(f"Leave out {program} and its options, and give the command that it starts.")
    theirs = shutil.which(program, path=env.get("PATH"))
    if not (theirs or shutil.which(program, path=Path(sys.executable).parent) or os.path.isfile(program)):
        raise UsageError(f"{program} is not a program on PATH. Activate the environment that you train in.")
    return Command(tuple(words), env, _interpreter(program, theirs))


def _split(line: str) -> list[str]:
    try:
        return shlex.split(line.replace("\\\n", " "))
    except ValueError as error:
        raise UsageError(f"The command cannot be read: {error}.") from None


def _interpreter(program: str, found: str | None) -> Path | None:
    """The Python that the command would train in: the one beside its program, or else that on PATH."""
    if found and is_python(program) and os.sep in program:
        return _unless_ours(Path(found).absolute())
    beside = found and (found if is_python(program) else shutil.which("python", path=Path(found).parent))
    is_systems = not is_python(program) and str(beside).startswith(("/usr/bin/", "/bin/"))  # beside a shell
    for python in filter(None, (None if is_systems else beside, shutil.which("python"))):
        with suppress(OSError):
            asked = subprocess.run([python, "-c", _WITH_TORCH], capture_output=True, text=True, check=False)
            if lines := asked.stdout.splitlines():
                return _unless_ours(Path(lines[-1]))
    return None


def _unless_ours(python: Path) -> Path | None:
    """An environment is known by its folder, since its `python` is a link to another's."""
    return None if python.parent.resolve() == Path(sys.executable).parent.resolve() else python
