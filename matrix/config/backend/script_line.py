"""Reads the command line in a backend file's `script`."""

import ast
import re
from pathlib import Path
from typing import Any

from matrix.config.backend.command_words import command_words
from runners.declared.script import Script
from runners.errors import UsageError, unknown

_LAUNCHERS = (
    "torchrun",
    "accelerate",
    "deepspeed",
    "srun",
    "torch.distributed.run",
    "torch.distributed.launch",
)
# The optional libraries, each with a module that takes seconds to import.
_SLOW_IMPORTS = {"datasets": "datasets", "peft": "peft", "trl": "trl.trainer.sft_trainer"}


def read_script(typed: Any, file: Path) -> dict[str, Any]:
    """The keys of the backend file that follow from it."""
    words = command_words(typed, file, "script")
    if words and re.fullmatch(r"python[\d.]*", words[0]):
        words = words[2:] if words[1:2] == ["-u"] else words[1:]
    is_module = words[:1] == ["-m"]
    program, *arguments = words[is_module:] or [""]
    if not program or program in _LAUNCHERS:
        raise UsageError(f"{file}: script: start it with the Python file. matrix launches the ranks itself.")
    for name in (name for word in arguments for name in re.findall(r"\{(\w+)\}", word)):
        if name not in Script.PLACEHOLDERS:
            raise UsageError(f"{file}: script: {unknown('placeholder', name, Script.PLACEHOLDERS)}")
    folder = file.parent.parent.absolute()
    if is_module:
        imported = {program.partition(".")[0]}
    else:
        program = str(path := _find(program, folder, file))
        imported = _top_level_imports(path)
    packages = sorted(imported & _SLOW_IMPORTS.keys())
    return {
        "script": Script(program=program, is_module=is_module, arguments=arguments, folder=folder),
        "packages": packages,
        "preload": [_SLOW_IMPORTS[package] for package in packages],
    }


def _find(program: str, folder: Path, file: Path) -> Path:
    for place in (folder, file.parent, Path.cwd()):
        if (path := place / Path(program).expanduser()).is_file():
            return path.absolute()
    raise UsageError(f"{file}: script: {program} is not a file in {folder} or in the working folder.")


def _top_level_imports(path: Path) -> set[str]:
    """Those that the script cannot do without."""
    try:
        statements = ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError):
        return set()  # its own interpreter may be newer, or will name the mistake
    names = [alias.name for each in statements if isinstance(each, ast.Import) for alias in each.names]
    names += [each.module or "" for each in statements if isinstance(each, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}
