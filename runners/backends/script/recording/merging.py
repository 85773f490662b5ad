"""Whether a script merges its adapter. It is stopped before it gets there, so its source has to tell."""

import ast
import os
import sys
from pathlib import Path

_MERGES = {"merge_and_unload", "merge_adapter"}


def calls_merge(program: Path) -> bool:
    """Whether its file, or one beside it that it has imported, names one of peft's merges."""
    imported = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    beside = f"{program.parent}{os.sep}"
    files = {Path(file) for file in imported if isinstance(file, str) and file.startswith(beside)}
    siblings = (file for file in files if file.parent == program.parent and file.suffix == ".py")
    return any(map(_names_merge, {program, *siblings}))


def _names_merge(file: Path) -> bool:
    nodes = ast.walk(ast.parse(file.read_bytes()))
    return any(isinstance(node, ast.Attribute) and node.attr in _MERGES for node in nodes)
