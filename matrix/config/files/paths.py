"""Where this installation lies, and where a path in a config file is looked for."""

import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
CONF = ROOT / "conf"


def find_path(typed: str, folders: Iterable[Path], fits: Callable[[Path], bool] = Path.exists) -> Path | None:
    """The absolute path in the first of the folders where `typed` fits, or None."""
    places = ((folder / Path(typed).expanduser()).absolute() for folder in folders)
    return next(filter(fits, places), None)


def beside(file: Path, typed: str) -> Path:
    """A path in a config file, from the working folder unless it exists only in the file's own folder."""
    return find_path(typed, [Path.cwd(), file.parent]) or Path(typed).expanduser().absolute()


def hide_working_folder() -> None:
    """Takes the working folder off `sys.path`, where `python -m` puts it.

    Users often have a `conf/`, `runners/` or `reports/` of their own, which would hide ours.
    """
    if Path.cwd() != ROOT:
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path.cwd()]
        os.environ["PYTHONSAFEPATH"] = "1"  # the same, for the processes that Hydra's launchers start
