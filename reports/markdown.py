"""`parity.md`."""

import itertools
import re
from collections.abc import Iterator, Sequence

import pandas

from reports import mismatches
from reports.baseline import by_cell
from reports.grid import LEGEND, Grid, cell_name, cell_text, count_of, figures, grids, same_failures
from reports.report import Report
from runners.result import Status

_CONTROLS = re.compile(r"[\x00-\x1f\x7f\x85\u2028\u2029]+")
_HEADINGS = {Status.XFAIL: "Known faults", Status.SKIP: "Skipped", Status.UNSUPPORTED: "Unsupported"}


def text(value: str) -> str:
    """Escapes Markdown. An underscore inside a word is not markup, so it is left as it is."""
    escaped = re.sub(r"[\\`*\[\]<>|&~#$!]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"\\{match[0]}", value)
    return _CONTROLS.sub(" ", escaped)


def code(value: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", value)), default=0))
    padding = " " if "`" in value else ""
    return f"{fence}{padding}{_CONTROLS.sub(' ', value)}{padding}{fence}"


def render_markdown(report: Report) -> str:
    return "\n\n".join(blocks(report, failures_first=False)) + "\n"


def blocks(report: Report, failures_first: bool) -> Iterator[str]:
    yield f"# Parity{f' of {text(report.title)}' if report.title else ''}: {text(report.verdict)}"
    yield report.counts
    changes = itertools.chain(_failures(report), _baseline(report))
    for part in (changes, _grids(report)) if failures_first else (_grids(report), changes):
        yield from part
    for status, heading in _HEADINGS.items():
        if reasons := report.reasons(status):
            yield f"## {heading}"
            yield bullets([f"{count_of(pairs)}: {text(reason)}" for reason, pairs in reasons.items()])
    if rows := mismatches.mismatch_rows(report.results):
        yield from (f"## {mismatches.TITLE}", mismatches.LEGEND)
        yield table([list(map(text, row)) for row in rows], mismatches.COLUMNS)
    yield from _dtype_costs(report)
    if environments := report.environments():
        yield "## Device and versions"
        yield bullets([text(line) for line in environments])


def bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def table(rows: Sequence[Sequence[str]], columns: Sequence[str]) -> str:
    return pandas.DataFrame(rows, columns=columns).to_markdown(index=False, disable_numparse=True)


def _grids(report: Report) -> Iterator[str]:
    if caveats := [line.partition("Run: ") for line in report.caveats()]:
        yield bullets(
            [text(before + run) + (code(command) if run else "") for before, run, command in caveats]
        )
    for grid in grids(report.results):
        yield f"## {text(grid.title)}"
        yield _grid(grid)
    yield LEGEND


def _grid(grid: Grid) -> str:
    rows = []
    for names, by_dtype in grid.rows.items():
        cells = [cell_text(by_dtype[dtype]) if dtype in by_dtype else "" for dtype in grid.dtypes]
        rows.append([*map(text, names), *(f"**{cell}**" if cell[:1].isupper() else cell for cell in cells)])
    return table(rows, ["backend", "layout", *map(text, grid.dtypes)])


def _failures(report: Report) -> Iterator[str]:
    if report.failing:
        yield "## Failures"
    for result, checks in report.failing:
        lines = []
        for names, check in same_failures(checks):
            where = f" at {code(check.where)}" if check.where else ""
            numbers = f" ({figures(check)})" if figures(check) else ""
            lines.append(f"**{names}** {check.status}{where}: {text(check.reason)}{numbers}")
        yield f"### {text(cell_name(result))}\n\n" + bullets([*lines, f"Rerun: {code(result.rerun)}"])


def _baseline(report: Report) -> Iterator[str]:
    if not (comparison := report.comparison):
        return
    yield f"## Against the baseline {text(comparison.name)}"
    for heading, changes in comparison.changes.items():
        yield f"**{heading}**"
        yield bullets([f"{code(cell)} {text(what)}" for cell, what in by_cell(changes)])
    if not comparison.changes:
        yield "Nothing changed."
    yield "**Versions**"
    yield bullets([text(line) for line in comparison.versions])


def _dtype_costs(report: Report) -> Iterator[str]:
    costs = {
        (result.axes.model, result.axes.input, result.axes.dtype): result.dtype_cost
        for result in report.results
        if result.dtype_cost
    }
    rows = [[*map(text, key), f"{cost.mean_abs:.2g}", f"{cost.max_abs:.2g}"] for key, cost in costs.items()]
    if rows:
        yield "## What the dtype alone costs"
        yield "Hugging Face's own logits in each dtype, against the same weights in fp64."
        yield table(rows, ["model", "input", "dtype", "mean difference", "max difference"])
