"""One row for each cell and check."""

import csv
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from reports.grid import one_line
from runners.result import CellResult

if TYPE_CHECKING:
    import pandas

_AXES = ("model", "dtype", "layout", "backend", "input")
_FIGURES = ("ratio", "limit", "error", "floor", "max_abs", "mean_abs")
_GAP = "mean_exp_abs_log_p"
COLUMNS = ("cell", *_AXES, "device", "check", "status", *_FIGURES, "where", "reason", "seconds", _GAP)
_axes_of, _figures_of = attrgetter(*_AXES), attrgetter(*_FIGURES)
_FORMULA_STARTS = ("=", "+", "-", "@")


def _rows(
    results: Sequence[CellResult], text: Callable[[str], str], figures: Callable[[Any], Sequence[object]]
) -> Iterator[tuple[object, ...]]:
    for result in results:
        head = text(result.id), *map(text, _axes_of(result.axes)), result.device
        seconds = figures([round(result.seconds, 2)])
        for check in result.checks:
            tail = text(check.where), text(check.reason)
            mismatch = check.mismatches.get("the trainer") or check.mismatches.get("the truth")
            last = *seconds, *figures([mismatch.mean_exp_abs if mismatch else None])
            yield *head, check.check, str(check.status), *figures(_figures_of(check)), *tail, *last


def to_frame(results: Sequence[CellResult]) -> "pandas.DataFrame":
    import pandas  # only here: it takes longer to load than most reports take to write

    frame = pandas.DataFrame(_rows(results, one_line, list), columns=COLUMNS)
    return frame.astype(dict.fromkeys((*_FIGURES, "seconds", _GAP), float))


def render_csv(results: Sequence[CellResult]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([COLUMNS, *_rows(results, _as_text, _as_figures)])
    return text.getvalue()


@functools.lru_cache(1024)
def _as_text(value: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    value = one_line(value)
    return f"'{value}" if value.lstrip(" ").startswith(_FORMULA_STARTS) else value


def _as_figures(values: Sequence[float | None]) -> list[str]:
    return ["" if value is None else f"{value:.6g}" for value in values]
