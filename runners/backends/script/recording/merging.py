"""Whether a script merges its adapter. It is stopped before it gets there, so its source has to tell."""

import ast
import sys
from pathlib import Path

_MERGES = {"merge_and_unload", "merge_adapter"}


def calls_merge(program: Path) -> bool:
    """Whether its file, or one beside it that it has imported, names one of peft's merges."""
    imported = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    files = {Path(file).resolve() for file in imported if isinstance(file, str) and file.endswith(".py")}
    return any(_names_merge(file) for file in {program, *files} if file.parent == program.parent)


def _names_merge(file: Path) -> bool:
    nodes = ast.walk(ast.parse(file.read_bytes()))
    return any(isinstance(node, ast.Attribute) and node.attr in _MERGES for node in nodes)
