"""The two ways in which a test runs a command of matrix: in its own process, or on shared warm parents."""

import csv
import io
import json
import logging
import os
import subprocess
import sys
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from matrix import cli, merge
from matrix.config.backend.backend_file import load_backend
from matrix.config.catalog import Catalog
from matrix.config.files.paths import ROOT
from matrix.running.interrupts import exit_code_of
from runners.launch.launcher import Launcher, Stopped
from runners.launch.site import Site
from runners.privacy.secrets.declared import DeclaredValues, set_declared


@dataclass
class Run:
    """A command that has ended, and the folder of its reports."""

    code: int
    stdout: str
    stderr: str
    out: Path

    @property
    def rows(self):
        assert (self.out / "parity.csv").exists(), self.stderr
        with (self.out / "parity.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    def select(self, **wanted):
        return [row for row in self.rows if all(row[key] == value for key, value in wanted.items())]

    def row(self, check, **wanted):
        (row,) = self.select(check=check, **wanted)
        return row

    def statuses(self, **wanted):
        rows = self.select(**wanted)
        assert len({row["cell"] for row in rows}) == 1, f"{wanted} is not one cell\n{self.stderr}"
        return {row["check"]: row["status"] for row in rows}

    def result(self, **wanted):
        (cell,) = {row["cell"] for row in self.select(**wanted)}
        return json.loads((self.out / "cells" / cell / "result.json").read_text())


def run_in_own_process(module, arguments, out, cwd, env):
    done = subprocess.run(
        [sys.executable, "-m", module, *arguments],
        cwd=cwd,
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=1500,
    )
    return Run(done.returncode, done.stdout, done.stderr, out)


class SharedLauncher(Launcher):
    """A launcher that keeps three parents for good: the reference's, the engines' and the scripts'.

    They start at once, so that none inherits a variable or a working folder that some test has set.
    """

    def __init__(self):
        super().__init__()
        with chdir(ROOT), mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
            for backend in (None, *(load_backend(Catalog(), name) for name in ("hf", "script_torch"))):
                self.versions(Site(backend=backend))
        self._kept = dict(self._parents)

    def is_usable(self):
        try:
            self.raise_if_stopped()
        except Stopped:
            return False
        return all(parent.alive for parent in self._kept.values())

    def close_other_parents(self):
        """Each holds about 0.7 GB, and the environment of the test that started it."""
        for key in self._parents.keys() - self._kept.keys():
            self._parents.pop(key).close()


class WarmCommands:
    """Runs commands in this process and with no network, so that the engines are imported only once."""

    def __init__(self):
        self._launcher = SharedLauncher()

    def close(self):
        self._launcher.__exit__()

    @contextmanager
    def launcher(self):
        """Lends the launcher to one command, and then undoes what the command did to this process."""
        try:
            with (
                chdir(ROOT),
                mock.patch.dict(os.environ),
                mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
                _forgetting_plugins(),
            ):
                yield self._launcher
        finally:
            set_declared(DeclaredValues())
            self._launcher.close_other_parents()
            if not self._launcher.is_usable():  # a run that ends early stops its launcher
                self.close()
                self._launcher = SharedLauncher()

    def run(self, module, arguments, out):
        stdout, stderr = io.StringIO(), io.StringIO()
        with (
            self.launcher() as launcher,
            redirect_stdout(stdout),
            redirect_stderr(stderr),
            mock.patch.object(logging.getLogger("matrix"), "handlers", [logging.StreamHandler(stderr)]),
        ):
            if module == "matrix.merge":
                code = exit_code_of(lambda: merge.main(arguments))
            else:
                code = cli.main(arguments, launcher)
        if code == 130:  # the command caught a Ctrl-C that was meant for pytest
            raise KeyboardInterrupt
        return Run(code, stdout.getvalue(), stderr.getvalue(), out)


@contextmanager
def _forgetting_plugins():
    """The driver imports a backend's spec from its config folder, where another test's may have its name."""
    path, known = list(sys.path), set(sys.modules)
    try:
        yield
    finally:
        sys.path[:] = path
        importable = set(map(Path, map(os.path.abspath, path)))
        for name in sys.modules.keys() - known:
            file = vars(sys.modules[name]).get("__file__") if "." not in name else None
            if file and Path(file).stem == name and Path(file).parent not in importable:
                del sys.modules[name]
