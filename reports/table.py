"""One row for each cell and check."""

import csv
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from reports.grid import one_line
from runners.result import CellResult

if TYPE_CHECKING:
    import pandas

_AXES = ("model", "dtype", "layout", "backend", "input")
_FIGURES = ("ratio", "limit", "error", "floor", "max_abs", "mean_abs")
COLUMNS = ("cell", *_AXES, "device", "check", "status", *_FIGURES, "where", "reason", "seconds")
_FORMULA_STARTS = ("=", "+", "-", "@")


def _rows(
    results: Sequence[CellResult], text: Callable[[str], str], figure: Callable[[Any], object]
) -> Iterator[tuple[object, ...]]:
    for result in results:
        head = text(result.id), *(text(getattr(result.axes, axis)) for axis in _AXES), result.device
        seconds = figure(round(result.seconds, 2))
        for check in result.checks:
            numbers = check.ratio, check.limit, check.error, check.floor, check.max_abs, check.mean_abs
            tail = text(check.where), text(check.reason), seconds
            yield *head, check.check, str(check.status), *map(figure, numbers), *tail


def to_frame(results: Sequence[CellResult]) -> "pandas.DataFrame":
    import pandas  # only here: it takes longer to load than most reports take to write

    frame = pandas.DataFrame(_rows(results, one_line, lambda value: value), columns=COLUMNS)
    return frame.astype(dict.fromkeys((*_FIGURES, "seconds"), float))


def render_csv(results: Sequence[CellResult]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([COLUMNS, *_rows(results, _as_text, _as_figure)])
    return text.getvalue()


@functools.lru_cache(1024)
def _as_text(value: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    value = one_line(value)
    return f"'{value}" if value.lstrip(" ").startswith(_FORMULA_STARTS) else value


def _as_figure(value: float | None) -> str:
    return "" if value is None else f"{value:.6g}"
