"""Loads the user's code by its import path."""

import importlib.util
import itertools
import pkgutil
import re
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from runners.errors import UsageError

# Names that earlier releases had, each with what replaces it.
_REMOVED = {"way_round": "runners.backends.hf.workarounds", "WayRound": "runners.cell.Workaround"}


def extend_path(folders: Sequence[Path], names_to_load: Iterable[str]) -> None:
    """Append the folders to `sys.path`, where a user's own `runners/` or `conf/` cannot shadow ours."""
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]
    for name in names_to_load:
        _refuse_if_hidden(re.split("[.:]", name)[0], folders)


def _refuse_if_hidden(package: str, folders: Sequence[Path]) -> None:
    """Raise if a module earlier on `sys.path` has the user's module's name, and would be tested instead."""
    theirs = PathFinder.find_spec(package, [str(folder) for folder in folders])
    if package != "runners" and theirs and theirs.origin:
        found = importlib.util.find_spec(package)
        if found and found.origin and not Path(found.origin).samefile(theirs.origin):
            raise UsageError(
                f"{found.origin} hides {theirs.origin}. Rename yours, "
                f"or put it first with env: {{PYTHONPATH: ...}}."
            )


def resolve(name: str) -> Any:
    try:
        _import_modules_of(name)
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        for old, new in _REMOVED.items():
            if re.search(rf"'(runners\.backends\.hf\.)?{old}'", str(error)):
                raise UsageError(f"Cannot load {name}: `{old}` was removed. Write {new}.") from error
        raise UsageError(
            f"Cannot load {name}: {error}. Plugins load from the working folder, the config folder "
            "and installed packages."
        ) from error


def _import_modules_of(name: str) -> None:
    """Import the modules along a dotted name, so that an import error in one of them is raised as it is.

    `pkgutil.resolve_name` swallows that error and reports a missing attribute instead.
    """
    for prefix in itertools.accumulate(name.partition(":")[0].split("."), "{}.{}".format):
        try:
            importlib.import_module(prefix)
        except ModuleNotFoundError as error:
            if error.name != prefix:
                raise
            return
