"""Makes the reports of a run from its files. A single run, a multirun and a merge all end here."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import GetPydanticSchema
from pydantic_core import core_schema

from matrix.running.out import RunPlan, read_result
from matrix.running.ownership import WITHDRAWN_CSV
from reports.formats.files import write_reports
from reports.formats.terminal import print_report
from reports.report import Report
from runners.privacy.secrets.declared import as_setting
from runners.result import CellResult

_LEFT_UNREAD = GetPydanticSchema(lambda *_: core_schema.typed_dict_schema({}, extra_behavior="ignore"))


class _ReportedResult(CellResult):
    """A result without its resolved cell, which no report shows and which takes a fifth of the reading."""

    cell: Annotated[dict[str, Any], _LEFT_UNREAD] = {}


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pauses the garbage collector. Results hold no cycles, and scanning them is slower than reporting."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # Freezing and unfreezing moves every object to the oldest generation without a scan. Otherwise the
        # next collection would scan all the new results.
        gc.freeze()
        gc.unfreeze()
        if was_enabled:
            gc.enable()


@_without_collection()
def publish(out: Path, plan: RunPlan, interrupted: bool = False) -> Report:
    selected = [cell for cell in plan.cells if cell.selected]
    report = Report(
        title=plan.title,
        results=[read_result(out, cell, plan.run_id, _ReportedResult) for cell in selected],
        named_checks=plan.named_checks,
        require_all=plan.require_all,
        interrupted=interrupted,
        baseline=plan.baseline,
        planned_elsewhere=frozenset(cell.id for cell in plan.cells if not cell.selected),
    )
    try:
        write_reports(report, out)
        (out / WITHDRAWN_CSV).unlink(missing_ok=True)
    finally:
        print_report(report)
    print(f"Reports: {as_setting(str(out / 'parity.md'))}")
    return report
