"""The terminal's output: live progress on standard error, and the final report."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from reports import glance, grid, mismatches
from reports.causes import FailureGroup
from reports.report import Report
from runners.notes import NoteKind
from runners.result import CellResult, Status

_MAX_ROWS, _MAX_FAILURES = 400, 20
_STYLES = {Status.PASS: "green", Status.XFAIL: "yellow", Status.SKIP: "cyan", Status.UNSUPPORTED: "dim"}


def plain(text: str, style: str = "") -> Text:
    """Text that rich does not read as markup."""
    return Text(grid.printable(text), style)


def styled(result: CellResult) -> Text:
    return plain(grid.cell_text(result), _STYLES.get(result.status, "bold red"))


@contextmanager
def live_progress(num_cells: int) -> Iterator[Callable[[CellResult], None]]:
    console = Console(stderr=True, soft_wrap=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=num_cells)

        def on_result(result: CellResult) -> None:
            progress.advance(bar)
            head = f"[{progress.tasks[0].completed:.0f}/{num_cells}] {grid.cell_name(result)}: "
            console.print(
                plain(head) + styled(result) + plain(f" ({result.seconds:.1f} s)" if result.seconds else "")
            )

        yield on_result


def print_report(report: Report) -> None:
    console = Console(soft_wrap=True)
    if not console.is_terminal:
        console.width = 200
    for block in _blocks(report):
        console.print(block)


def _blocks(report: Report) -> Iterator[Text | Table]:
    tables = grid.grids(report.results)
    if sum(len(parity.rows) + 4 for parity in tables) <= _MAX_ROWS:
        for parity in tables:
            yield plain(f"\n{parity.title}", "bold")
            yield _table(["backend", "layout", *parity.dtypes], _parity_rows(parity))
        yield plain(f"{grid.LEGEND}\n", "dim")
    rows = mismatches.mismatch_rows(report.results)
    if 0 < len(rows) <= _MAX_ROWS:
        yield plain(mismatches.TITLE, "bold")
        yield _table(mismatches.COLUMNS, (map(plain, row) for row in rows))
        yield plain(f"{mismatches.LEGEND}\n", "dim")
    for status in (Status.XFAIL, Status.SKIP, Status.UNSUPPORTED):
        for reason, pairs in report.reasons(status).items():
            yield plain(f"{status} ({grid.count_of(pairs)}): {reason}", _STYLES[status])
    for cause in report.causes[:_MAX_FAILURES]:
        yield from _cause(cause)
    if len(report.causes) > _MAX_FAILURES:
        yield plain(f"\n... and {len(report.causes) - _MAX_FAILURES} more causes, which the reports list.")
    if diff := report.comparison:
        sizes = {heading: sum(map(len, changes.values())) for heading, changes in diff.changes.items()}
        counts = ", ".join(f"{size} {heading.lower()}" for heading, size in sizes.items())
        yield plain(f"\nAgainst the baseline: {counts or 'nothing changed'}. {'; '.join(diff.versions)}")
    # The last screen is the one that a terminal shows.
    if notes := [note for note, kind in report.notes.items() if kind is not NoteKind.NOT_TESTED]:
        yield plain("\n".join(["", *notes]))
    if gaps := glance.gaps(report):
        yield plain("\n  ".join([f"\n{glance.GAPS}:", *gaps]))
    yield plain(f"\n{glance.QUESTION} {glance.answer(report)}")
    color = "green" if report.has_passed else "red" if report.exit_code else "yellow"
    yield plain(f"{report.verdict}. {report.counts}", f"bold {color}")


def _cause(cause: FailureGroup) -> Iterator[Text]:
    yield plain(f"\n{cause.title}", "bold red")
    if len(cause.cells) > 1:
        yield plain(f"  such as {grid.cell_name(cause.example)}:")
    for names, check in grid.same_failures(cause.checks):
        yield plain(f"  {names}: {grid.status_and_place(check)}: {check.reason}")
        if numbers := grid.figures(check):
            yield plain(f"    {numbers}", "dim")
    if cause.example.status in (Status.ERROR, Status.TIMEOUT):
        tail = cause.example.log_tail.splitlines()[-6:]
        yield plain("\n".join(f"    | {line}" for line in tail), "dim")
    yield plain(f"  rerun: {cause.example.rerun}")


def _parity_rows(parity: grid.Grid) -> Iterator[list[Text]]:
    for names, by_dtype in parity.rows.items():
        yield [*map(plain, names), *(styled(result) if result else Text() for result in by_dtype.values())]


def _table(columns: Iterable[str], rows: Iterable[Iterable[Text]]) -> Table:
    table = Table(*(Column(plain(name)) for name in columns), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*row)
    return table
