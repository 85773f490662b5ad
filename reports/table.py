"""One row for each cell and check."""

from collections.abc import Sequence

import pandas

from runners.result import CellResult

_AXES = ("model", "dtype", "layout", "backend", "input")
_FIGURES = ("ratio", "limit", "error", "floor", "max_abs", "mean_abs")
COLUMNS = ("cell", *_AXES, "device", "check", "status", *_FIGURES, "where", "reason", "seconds")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def to_frame(results: Sequence[CellResult]) -> pandas.DataFrame:
    rows = []
    for result in results:
        head = result.id, *(getattr(result.axes, axis) for axis in _AXES), result.device
        for check in result.checks:
            numbers = check.ratio, check.limit, check.error, check.floor, check.max_abs, check.mean_abs
            rows.append(
                (
                    *head,
                    check.check,
                    str(check.status),
                    *numbers,
                    check.where,
                    check.reason,
                    round(result.seconds, 2),
                )
            )
    return pandas.DataFrame(rows, columns=COLUMNS).astype(dict.fromkeys((*_FIGURES, "seconds"), float))


def render_csv(results: Sequence[CellResult]) -> str:
    frame = to_frame(results)
    for column in ("cell", *_AXES, "where", "reason") if results else ():
        # A spreadsheet would run such text as a formula.
        is_formula = frame[column].str.lstrip(" ").str.startswith(_FORMULA_STARTS)
        frame.loc[is_formula, column] = "'" + frame.loc[is_formula, column]
    return frame.to_csv(index=False, float_format="%.6g", lineterminator="\n")
