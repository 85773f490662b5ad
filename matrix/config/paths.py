"""Where this installation lies."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CONF = ROOT / "conf"


def hide_working_folder() -> None:
    """Users often have a `conf/`, `runners/` or `reports/` of their own, and `python -m` would import it."""
    if Path.cwd() != ROOT:
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path.cwd()]
        os.environ["PYTHONSAFEPATH"] = "1"  # for the launchers' workers
