"""A declarative test-matrix runner for numerical parity. This package decides what runs."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas


def run(overrides: str | Sequence[str]) -> "pandas.DataFrame":
    """Run what the same command line would, and return the rows of `parity.csv`.

    `attrs` holds the `exit_code` and the `out` folder. Bad input raises `runners.errors.UsageError`.
    """
    # Imported here, so that `__main__` can first take the working folder off `sys.path`.
    from matrix.running.withdrawal import withdraw_typed_out

    arguments = shlex.split(overrides) if isinstance(overrides, str) else overrides
    withdraw_typed_out(arguments)
    from matrix.cli import run_to_frame

    return run_to_frame(arguments)
