"""`python -m matrix.shrink`: cuts a failing cell down to the smallest one that fails the same check."""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from matrix.config.files.paths import hide_working_folder
from matrix.running.interrupts import exit_code_of, interruptible

if __name__ == "__main__":
    hide_working_folder()

from matrix.hunting.shrinker import NotReproduced, Shrinker
from matrix.hunting.trials import Trials
from matrix.running.locks import claim
from matrix.running.out import read_last_plan, read_result
from matrix.running.ownership import clear_run, not_ours, opens_with
from reports.formats.shrunk import Try, render_shrunk
from reports.grid import printable, status_and_place
from runners.base.records import write_atomically
from runners.errors import UsageError, unknown
from runners.launch.launcher import Launcher
from runners.privacy.redactor import redact_message
from runners.result import CellResult, CheckResult, Status

_SHRINKABLE = (Status.FAIL, Status.ERROR, Status.TIMEOUT, Status.XFAIL)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m matrix.shrink", description=__doc__.partition(": ")[2])
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder of a run")
    parser.add_argument("cell", metavar="CELL", help="a cell's id, from parity.csv or OUT/cells")
    parser.add_argument("--check", help="the check to keep failing (default: the first that fails)")
    options = parser.parse_args(arguments)
    out = options.out.expanduser()
    plan = read_last_plan(out)
    cells = {cell.id: cell for cell in plan.cells}
    cell_id = Path(options.cell).name
    if cell_id not in cells:
        raise unknown("cell", cell_id, cells)
    original = read_result(out, cells[cell_id], plan.run_id)
    failure = _failure(original, options.check)
    folder = out / "shrunk" / original.id
    report = folder / f"{failure.check}.md"
    if os.path.lexists(report) and not opens_with(report, rf"# .+ at \S+: {failure.check} \w+\r?\n".encode()):
        raise not_ours(report)
    with interruptible(), Launcher() as launcher, claim(folder):
        report.unlink(missing_ok=True)
        for earlier_try in (folder / failure.check).glob("try*/"):
            clear_run(earlier_try)
        shrinker = Shrinker(failure, Trials(launcher), folder / failure.check, _show)
        try:
            shrunk = shrinker.shrink(original)
        except NotReproduced as error:
            print(printable(redact_message(str(error))), file=sys.stderr)
            return 1
        shrunk = replace(shrunk, refused=[_without_secrets(tried) for tried in shrunk.refused])
        write_atomically(report, render_shrunk(shrunk))
    print(printable(f"{failure.check}: {status_and_place(shrunk.check)}: {shrunk.check.reason}"))
    print(printable(f"{shrunk.summary}\nReport: {report}\n{shrunk.result.rerun}"))
    return 0


def _without_secrets(tried: Try) -> Try:
    need = replace(tried.need, text=redact_message(tried.need.text)) if tried.need else None
    return Try(redact_message(tried.name), need, tried.outcome, redact_message(tried.remark))


def _show(tried: object) -> None:
    print(printable(redact_message(str(tried)))[:200], file=sys.stderr, flush=True)


def _failure(result: CellResult, name: str | None) -> CheckResult:
    checks = {check.check: check for check in result.checks}
    if name and name not in checks:
        raise unknown(f"check of {result.id}", name, checks)
    failures = [
        check for check in result.checks if check.status in _SHRINKABLE and name in (None, check.check)
    ]
    if not failures:
        status = checks[name].status if name else result.status
        raise UsageError(
            f"{name or result.id} did not fail, so there is nothing to shrink. Its status: {status}."
        )
    return min(failures, key=lambda check: _SHRINKABLE.index(check.status))


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: main(sys.argv[1:])))
