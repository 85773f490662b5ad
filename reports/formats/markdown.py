"""`parity.md`."""

import functools
import re
from collections.abc import Iterator, Sequence

from reports import glance, mismatches
from reports.baseline import by_cell
from reports.grid import LEGEND, Grid, cell_name, cell_text, count_of, figures, grids, one_line, same_failures
from reports.report import Report
from runners.result import Status

_CAUSES_AT_A_GLANCE = 6
_HEADINGS = {Status.XFAIL: "Known faults", Status.SKIP: "Skipped", Status.UNSUPPORTED: "Unsupported"}


@functools.lru_cache(1024)
def text(value: str) -> str:
    """Escapes Markdown. An underscore inside a word is not markup, so it is left as it is."""
    return re.sub(
        r"[\\`*\[\]<>|&~#$!]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"\\{match[0]}", one_line(value)
    )


def code(value: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", value)), default=0))
    padding = " " if "`" in value else ""
    return f"{fence}{padding}{one_line(value)}{padding}{fence}"


def render_markdown(report: Report) -> str:
    return "\n\n".join(blocks(report)) + "\n"


def blocks(report: Report) -> Iterator[str]:
    yield f"# Parity{f' of {text(report.title)}' if report.title else ''}: {text(report.verdict)}"
    yield report.counts
    yield from _glance(report)
    yield from _failures(report)
    yield from _baseline(report)
    if report.notes:
        yield "## Notes"
        yield bullets([text(note) for note in report.notes])
    for grid in grids(report.results):
        yield f"## {text(grid.title)}"
        yield _grid(grid)
    yield LEGEND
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
    widths = [max(3, *map(len, column)) for column in zip(columns, *rows, strict=True)]
    lines = columns, [":".ljust(width, "-") for width in widths], *rows
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _glance(report: Report) -> Iterator[str]:
    yield f"**{glance.QUESTION}** {glance.answer(report)}"
    if len(report.causes) > 1:
        lines = [f"{text(cause.title)}: {text(cause.gist)}" for cause in report.causes[:_CAUSES_AT_A_GLANCE]]
        if len(lines) < len(report.causes):
            lines.append("and more, below")
        yield bullets(lines)
    if gaps := glance.gaps(report):
        yield f"**{glance.GAPS}**"
        lines = [text(line) for line in gaps]
        if command := glance.fp32_command(report):
            lines = [line.replace(text(command), code(command)) for line in lines]
        yield bullets(lines)


def _grid(grid: Grid) -> str:
    rows = []
    for names, by_dtype in grid.rows.items():
        cells = [cell_text(result) if result else "" for result in by_dtype.values()]
        rows.append([*map(text, names), *(f"**{cell}**" if cell[:1].isupper() else cell for cell in cells)])
    return table(rows, ["backend", "layout", *map(text, grid.dtypes)])


def _failures(report: Report) -> Iterator[str]:
    if report.causes:
        yield "## Failures"
    for cause in report.causes:
        lines = [f"Such as {text(cell_name(cause.example))}:"] if len(cause.cells) > 1 else []
        for names, check in same_failures(cause.checks):
            where = f" at {code(check.where)}" if check.where else ""
            numbers = f" ({figures(check)})" if figures(check) else ""
            lines.append(f"**{names}** {check.status}{where}: {text(check.reason)}{numbers}")
        yield f"### {text(cause.title)}\n\n" + bullets([*lines, f"Rerun: {code(cause.example.rerun)}"])
        if len(cause.cells) > 1:
            names = bullets([text(cell_name(cell)) for cell in cause.cells])
            yield f"<details><summary>All {len(cause.cells)} cells</summary>\n\n{names}\n\n</details>"


def _baseline(report: Report) -> Iterator[str]:
    comparison = report.comparison
    if not comparison:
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
