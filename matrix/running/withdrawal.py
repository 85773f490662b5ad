"""Takes an earlier run's verdict out of a folder before a new run starts: SIGKILL gives no chance later."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from matrix.running.out import read_plan
from reports.files import REPORT_FILES
from runners.errors import UsageError

CSV, WITHDRAWN_CSV = "parity.csv", ".withdrawn"


def withdraw_reports(out: Path) -> None:
    """The CSV stays under a hidden name, since it may be the baseline of the run after a killed one."""
    with suppress(FileNotFoundError):
        (out / CSV).replace(out / WITHDRAWN_CSV)
    for name in REPORT_FILES:
        (out / name).unlink(missing_ok=True)


@contextmanager
def withdrawing(out: Path) -> Iterator[None]:
    """Withdraws the reports and the plan, and puts them back if the block refuses the command.

    The results stay, for `resume`.
    """
    files = (out / name for name in ("plan.json", *REPORT_FILES))
    earlier = {file: file.read_bytes() for file in files if file.is_file()}
    withdraw_reports(out)
    with suppress(UsageError):
        # Under a new id the earlier results do not count, so a merge shows them as missing.
        read_plan(out).but(run_id=uuid.uuid4().hex).write(out / "plan.json")
    try:
        yield
    except UsageError:
        for file, data in earlier.items():
            file.write_bytes(data)
        if out / CSV in earlier:
            forget_withdrawn(out)
        raise


def forget_withdrawn(out: Path) -> None:
    (out / WITHDRAWN_CSV).unlink(missing_ok=True)
