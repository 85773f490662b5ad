"""Runs each Python program of a command in this process, where the hooks are.

One rank runs a launch command, as one shell would. The others wait for the program that it starts its ranks
with, and run only that.
"""

import importlib
import os
import re
import runpy
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from runners.backends.script.fitting.settings import Settings
from runners.backends.script.hosting import variables
from runners.backends.script.hosting.host import Host
from runners.base.records import Record
from runners.declared.commands import is_python
from runners.errors import UsageError
from runners.notes import not_tested

# Run as `__main__`, each would be a new copy, without the hooks.
_HOOKED_MODULES = ("torch.distributed.run", "deepspeed.launcher.runner", "accelerate.commands.launch")
_SHELL = re.compile(r"(.*/)?(ba|z|da)?sh|.*\.sh")
_BACKGROUND_SECONDS = 60
_TAKES_A_VALUE = ("-W", "-X")


class Program(Record):
    words: tuple[str, ...]  # the whole command line
    env: dict[str, str]
    folder: Path


class Programs:
    def __init__(self, host: Host, settings: Settings) -> None:
        self._host, self._settings = host, settings
        self._shared = host.job.folder / "program.json"
        self._running: Program | None = None
        self._kept: dict[str, str] = {}

    def start(self, words: Sequence[str], is_led: bool) -> None:
        """With `is_led`, the first rank alone starts the command."""
        self._kept = variables.kept_variables(self._host.job.cell.backend)
        if is_led and self._host.rank:
            while not self._shared.exists():
                time.sleep(0.01)
            self.run(Program.read(self._shared))
        else:
            self.run(self.here(words))

    def here(self, words: Sequence[str], env: Mapping[str, str] | None = None) -> Program:
        return Program(words=tuple(words), env=dict(env or os.environ), folder=Path.cwd())

    def run_as_ranks(self, program: Program) -> None:
        """In place of a launcher's ranks. Its words may hold torchrun's `${local_rank}`."""
        self._kept = variables.of_torchrun() | self._kept
        self.share(program)
        self.run(program)

    def share(self, program: Program | None = None) -> None:
        """Lets the other ranks start. Without a launcher they run the program that is running here."""
        program = program or self._running
        if program and not self._host.rank and not self._shared.exists():
            program.write(self._shared)

    def run(self, program: Program) -> None:
        rank = str(self._host.rank)
        words = [word.replace("${local_rank}", rank) for word in program.words]
        with self._as_a_process(program):
            if is_python(words[0]):
                self._run_python(words[1:])
            else:
                self._run_other(words)

    @contextmanager
    def _as_a_process(self, program: Program) -> Iterator[None]:
        before = self._running, sys.argv, list(sys.path), dict(os.environ)
        known = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        _replace_environment(variables.without_a_launchers(program.env) | self._kept)
        self._running = program
        with chdir(self._host.view.shown(program.folder) or program.folder):  # after `cd /their/folder`
            named = os.environ.get("PYTHONPATH", "").split(os.pathsep)
            self._put_on_path([os.path.abspath(entry) for entry in named if entry not in known])
            yield
        # After an exception all stays, since the rank's report may still need the script's modules.
        self._running, sys.argv, sys.path[:], _ = before
        _replace_environment(before[-1])

    def _put_on_path(self, folders: list[str]) -> None:
        """A package that was imported ahead of time would hide the copy that the command means to run."""
        imported = [name for name in sys.modules if "." not in name and name not in sys.stdlib_module_names]
        for name in imported if folders else ():
            spec, ours = PathFinder.find_spec(name, folders), getattr(sys.modules[name], "__file__", None)
            is_hidden = spec and spec.origin and ours and not os.path.samefile(spec.origin, ours)
            if is_hidden and name not in ("runners", "sitecustomize", "__main__"):
                theirs = os.pathsep.join(str(self._host.view.original(Path(folder))) for folder in folders)
                self._host.record(python_path=theirs)
                raise UsageError(f"the command brings its own {name}. Add env: {{PYTHONPATH: {theirs}}}")
        sys.path[:0] = folders

    def _run_python(self, words: list[str]) -> None:
        while words and re.fullmatch("-[A-Za-z]+", words[0]) and words[0] not in ("-m", "-c"):
            words = words[2 if words[0] in _TAKES_A_VALUE else 1 :]
        if words[:1] == ["-c"]:
            sys.argv = ["-c", *words[2:]]
            sys.path.insert(0, "")
            exec(compile(words[1], "<string>", "exec"), {"__name__": "__main__"})
        elif words[:1] == ["-m"]:
            self._run_module(words[1], words[2:])
        else:
            self._run_file(Path(os.path.abspath(words[0])), words[1:])

    def _run_module(self, name: str, arguments: list[str]) -> None:
        sys.argv = [name, *self._settings.in_words(arguments)]
        sys.path.insert(0, str(self._host.view.original(Path.cwd())))
        if name in _HOOKED_MODULES:
            importlib.import_module(name).main()
            return
        spec = find_spec(name)
        if spec and spec.submodule_search_locations is not None:
            spec = find_spec(f"{name}.__main__")
        self._host.program_file = Path(spec.origin).resolve() if spec and spec.origin else None
        runpy.run_module(name, run_name="__main__", alter_sys=True)

    def _run_file(self, file: Path, arguments: list[str]) -> None:
        view = self._host.view
        theirs = view.original(file) if view.original(file).exists() else file
        self._host.program_file = theirs.resolve()
        sys.path.insert(0, str(theirs.resolve().parent))
        # What it writes beside `__file__` then lands in the scratch folder.
        if not theirs.is_symlink() and theirs.is_file() and (inside := view.shown(theirs)):
            draft = inside.with_name(f".{inside.name}.{os.getpid()}")
            file = Path(shutil.copy(theirs, draft)).replace(inside)
        sys.argv = [str(file), *self._settings.in_words(arguments)]
        runpy.run_path(str(file), run_name="__main__")

    def _run_other(self, words: list[str]) -> None:
        """Its Python programs hand themselves back to this process."""
        if words[0].endswith(".sh") and not shutil.which(words[0]):
            words = ["bash", *words]
        if not shutil.which(words[0]):
            raise UsageError(f"{words[0]} is not a program that can be run. Is its environment active?")
        if _SHELL.fullmatch(words[0]) and not self._host.view.is_enforced:
            raise UsageError(
                "this kernel cannot keep a shell from changing your files. Give its training command"
            )
        if _SHELL.fullmatch(words[0]):
            name = self._host.job.cell.backend.name
            self._host.note(not_tested(f"The shell script of {name} ran only up to its first training."))
        reading, writing = os.pipe()
        code = subprocess.call(words, stdin=subprocess.DEVNULL, pass_fds=[writing])
        os.close(writing)
        if code:
            sys.exit(code)
        # The pipe is open for as long as a program that it left in the background runs.
        with suppress(subprocess.TimeoutExpired):
            subprocess.call(["cat"], stdin=reading, timeout=_BACKGROUND_SECONDS)
        os.close(reading)


def _replace_environment(env: Mapping[str, str]) -> None:
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env)
