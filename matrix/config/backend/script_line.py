"""Reads the command line in a backend file's `script`."""

import ast
import re
from pathlib import Path
from typing import Any

from matrix.config.backend.command_words import check_placeholders, command_words
from matrix.config.files.paths import find_path
from runners.declared.commands import SCRIPT_PLACEHOLDERS, Script
from runners.errors import UsageError

_LAUNCHER = re.compile(r"torchrun|accelerate|deepspeed|srun|torch\.distributed\.(run|launch)")
# The optional libraries, node with a module that takes seconds to import.
_SLOW_IMPORTS = {"datasets": "datasets", "peft": "peft", "trl": "trl.trainer.sft_trainer"}


def read_script(typed: Any, file: Path) -> dict[str, Any]:
    """The fields of a backend that follow from its `script`: the script itself, and what it imports."""
    words = command_words(typed, file, "script")
    if words and re.fullmatch(r"python[\d.]*", words[0]):
        words = words[2:] if words[1:2] == ["-u"] else words[1:]
    is_module = words[:1] == ["-m"]
    if is_module:
        words = words[1:]
    program, *arguments = words or [""]
    if not program or _LAUNCHER.fullmatch(program):
        raise UsageError(f"{file}: script: start it with the Python file. matrix launches the ranks itself.")
    check_placeholders(arguments, SCRIPT_PLACEHOLDERS, file, "script")
    if variable := re.search(r"\$\{(\w+)\}", " ".join(arguments)):
        raise UsageError(f"{file}: script: no shell fills in {variable[0]}. Write ${{oc.env:{variable[1]}}}.")
    folder = file.parent.parent.absolute()
    if is_module:
        imported = {program.partition(".")[0]}
    else:
        path = find_path(program, [folder, file.parent, Path.cwd()], Path.is_file)
        if not path:
            raise UsageError(f"{file}: script: {program} is not a file in {folder} or in the working folder.")
        program = str(path)
        imported = _top_level_imports(path)
    packages = sorted(imported & _SLOW_IMPORTS.keys())
    return {
        "script": Script(program=program, is_module=is_module, arguments=arguments, folder=folder),
        "packages": packages,
        "preload": [_SLOW_IMPORTS[package] for package in packages],
    }


def _top_level_imports(path: Path) -> set[str]:
    """The packages that the script imports unconditionally."""
    try:
        statements = ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError):
        return set()  # its own interpreter may be newer, or will name the mistake
    names = [alias.name for node in statements if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in statements if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}
