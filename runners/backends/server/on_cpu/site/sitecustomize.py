"""Runs first in each process of a server on a CPU. matrix need not be installed in that Python."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

_HERE = Path(__file__).parent


def _import_runners() -> None:
    spec = importlib.util.spec_from_file_location("runners", _HERE.parents[3] / "__init__.py")
    assert spec
    sys.modules.setdefault("runners", importlib.util.module_from_spec(spec))


def _run_the_hidden_one() -> None:
    others = [folder for folder in sys.path if Path(folder).absolute() != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_import_runners()
importlib.import_module(f"runners.backends.server.on_cpu.{os.environ['MATRIX_SERVER']}").prepare()
importlib.import_module("runners.backends.server.on_cpu.wrong_dtypes").announce_bf16()
_run_the_hidden_one()
