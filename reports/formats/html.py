"""`parity.html`: one file, with its style, script and data inside."""

import base64
import hashlib
from pathlib import Path
from typing import Any

from jinja2 import Environment
from pydantic_core import to_json

from reports import glance
from reports.baseline import Earlier, by_cell
from reports.grid import LEGEND, Grid, cell_name, cell_text, figures, grids, printable
from reports.report import Report
from runners.result import CellResult, Status

_PAGE = Path(__file__).parent / "page"
_QUIET_LOG_LINES = 4  # the lines of log that are kept for a cell that did not fail


def render_html(report: Report) -> str:
    failing = {result.id for result, _ in report.failing}
    numbers = {result.id: number for number, result in enumerate(report.results)}
    before = {(row.cell, row.check): row for row in (report.baseline.rows if report.baseline else ())}
    changes = report.comparison.changes if report.comparison else {}
    changed = {heading: {cell for cell, _ in listed} for heading, listed in changes.items()}
    causes = {cell.id: number + 1 for number, cause in enumerate(report.causes) for cell in cause.cells}
    overview = {
        "cells": [
            _overview(result, result.id in failing)
            | {"changes": [heading for heading, cells in changed.items() if result.id in cells]}
            | {"cause": str(causes.get(result.id, ""))}
            for result in report.results
        ],
        "grids": [_numbered(grid, numbers) for grid in grids(report.results)],
    }
    script = "\n".join((_PAGE / name).read_text(encoding="utf-8") for name in ("plots.js", "page.js"))
    template = Environment(autoescape=True, finalize=_harmless).from_string(
        (_PAGE / "page.html").read_text(encoding="utf-8")
    )
    return template.render(
        report=report,
        glance=glance,
        numbers=numbers,
        by_cell=by_cell,
        legend=LEGEND,
        style=(_PAGE / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        overview=_embed(overview),
        # A line for each cell, parsed only when that cell is opened.
        details="\n".join(
            _embed(_details(report, result, result.id in failing, before)) for result in report.results
        ),
    )


def _harmless(value: object) -> object:
    return printable(value) if type(value) is str else value  # what is marked as safe is left alone


def _numbered(grid: Grid, numbers: dict[str, int]) -> dict[str, Any]:
    rows = [
        [*names, *(numbers[cell.id] if cell else None for cell in row.values())]
        for names, row in grid.rows.items()
    ]
    return {"title": grid.title, "dtypes": grid.dtypes, "rows": rows}


def _as_it_was(row: Earlier | None) -> str:
    if not row:
        return "not run"
    return str(row.status) if row.ratio is None else f"{row.status}, ratio {row.ratio:.3g}"


def _overview(result: CellResult, fails: bool) -> dict[str, Any]:
    shares = [check.ratio / check.limit for check in result.checks if check.ratio and check.limit]
    return {
        **vars(result.axes),
        "statuses": list(dict.fromkeys([result.status, *(check.status for check in result.checks)])),
        "text": cell_text(result),
        "fails": fails,
        "heat": round(max(shares, default=0), 2) if result.status is Status.PASS else None,
    }


def _details(
    report: Report, result: CellResult, fails: bool, before: dict[tuple[str, str], Earlier]
) -> dict[str, Any]:
    log = result.log_tail if fails else "\n".join(result.log_tail.splitlines()[-_QUIET_LOG_LINES:])
    return {
        "name": cell_name(result),
        "rerun": result.rerun,
        "log": log,
        "checks": [
            [check.check, check.status, check.where, report.reason(result, check), figures(check)]
            for check in result.checks
        ],
        "before": [
            _as_it_was(before.get((result.id, check.check))) for check in result.checks if report.baseline
        ],
        "plots": [
            [check.check, title, series.labels, series.values, series.reference]
            for check in result.checks
            for title, series in check.series.items()
        ],
    }


def _embed(data: Any) -> str:
    """JSON for a <script> element. `<` is escaped, so that no string in it can close the element."""
    return to_json(data, inf_nan_mode="strings").decode().replace("<", "\\u003c")
