"""Where this installation lies."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
CONF = ROOT / "conf"


def hide_working_folder() -> None:
    """Takes the working folder off `sys.path`, where `python -m` puts it.

    Users often have a `conf/`, `runners/` or `reports/` of their own, which would be imported in place of
    ours.
    """
    if Path.cwd() != ROOT:
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path.cwd()]
        os.environ["PYTHONSAFEPATH"] = "1"  # the same, for the processes that Hydra's launchers start
