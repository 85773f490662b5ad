"""Starts in each Python process that a rank's command starts, and offers the rank any that imports torch.

It may run in any interpreter, so it uses only the standard library. `children.py` is the other side.
"""

import importlib.machinery
import importlib.util
import json
import os
import signal
import stat
import sys
import time

_HERE = os.path.dirname(os.path.abspath(__file__))


class _Offering:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._offer = {
            "words": getattr(sys, "orig_argv", []),
            "env": dict(os.environ),
            "folder": os.getcwd(),
            "python": sys.executable,
            "prefix": sys.prefix,
            "is_piped": stat.S_ISFIFO(os.fstat(1).st_mode),
        }

    def find_spec(self, name: str, _path: object = None, _target: object = None) -> None:
        # Code on the command line asks a question, as for the number of GPUs, or is a library's worker.
        if name != "torch" or not self._offer or os.getpid() != self._pid or sys.argv[0] in ("-c", "-", ""):
            return
        offer, self._offer = self._offer, {}
        rank, _, folder = os.environ["MATRIX_RANK"].partition(":")
        stem = os.path.join(folder, str(self._pid))
        with open(f"{stem}.draft", "w") as file:
            json.dump(offer, file)
        os.rename(f"{stem}.draft", f"{stem}.offer")
        os.kill(int(rank), signal.SIGUSR2)
        while not os.path.exists(f"{stem}.answer"):
            os.kill(int(rank), 0)  # raises once the rank has gone
            time.sleep(0.02)
        with open(f"{stem}.answer") as file:
            code = json.load(file)
        if code is not None:
            os._exit(code)


def _run_the_hidden_one() -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if "MATRIX_RANK" in os.environ:
    sys.meta_path.insert(0, _Offering())
_run_the_hidden_one()
