"""Runs first in each Python child of a rank, and offers the rank any that may train or download.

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
            "is_in_background": signal.getsignal(signal.SIGINT) == signal.SIG_IGN,  # as a shell leaves it
        }

    def find_spec(self, name: str, _path: object = None, _target: object = None) -> None:
        # Code on the command line that imports torch asks for the number of GPUs, or is a library's worker.
        is_inline = sys.argv[0] in ("-c", "-", "")
        downloads = name == "huggingface_hub" and "download" in " ".join(getattr(sys, "orig_argv", []))
        is_wanted = (name == "torch" and not is_inline) or (downloads and sys.argv[0] not in ("-", ""))
        if not (is_wanted and self._offer) or os.getpid() != self._pid:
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
            printed = json.load(file)
        if printed is not None:  # the rank has run it
            print(printed, end="", flush=True)
            os._exit(0)


def _run_the_hidden_one() -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if "MATRIX_RANK" in os.environ:
    sys.meta_path.insert(0, _Offering())
_run_the_hidden_one()
