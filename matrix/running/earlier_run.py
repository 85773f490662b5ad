"""Reads an earlier run, from its folder or its CSV, also one that a spreadsheet has saved again."""

import io
import re
from pathlib import Path

from matrix.config.files.csv_file import COMMA_FIRST, find_header, rows_under
from matrix.config.files.text import read_text
from matrix.running.out import read_last_plan, read_result
from matrix.running.ownership import CSV, PLAN, WITHDRAWN_CSV, WITHDRAWN_PLAN
from reports.baseline import Baseline, Earlier, versions_by_backend
from runners.errors import UsageError, unknown
from runners.result import Status

MAX_MEGABYTES = 500
_NEEDED = ("cell", "check", "status")


def read_baseline(path: Path) -> Baseline:
    path = path.expanduser()
    folder = path.parent if path.name == CSV else path
    if (folder / WITHDRAWN_CSV).is_file() and not (folder / CSV).exists():
        if not (folder / WITHDRAWN_PLAN).is_file():
            return read_baseline(folder / WITHDRAWN_CSV).but(name=f"{path}, before its unfinished run")
        if path != folder:
            return read_baseline(folder / WITHDRAWN_CSV).but(name=str(path))
    if (path / PLAN).is_file():
        plan = read_last_plan(path)
        results = [read_result(path, cell, plan.run_id) for cell in plan.cells if cell.selected]
        rows = [
            Earlier(cell=result.id, check=check.check, status=check.status, ratio=check.ratio)
            for result in results
            for check in result.checks
        ]
        return Baseline(name=str(path), rows=tuple(rows), versions=versions_by_backend(results))
    file = path / CSV if path.is_dir() else path
    if not file.is_file():
        raise UsageError(f"baseline: {file} does not exist. Give an earlier run's folder or its parity.csv.")
    return Baseline(name=str(path), rows=_read_csv(file), versions={})


def _read_csv(path: Path) -> tuple[Earlier, ...]:
    # Excel saves in the code page of its locale. The columns that are read here are ASCII in all of them.
    lines = list(io.StringIO(read_text(path, MAX_MEGABYTES, errors="replace")))
    header = find_header(lines, lambda row: set(_NEEDED) <= set(map(str.lower, _plain(row))), COMMA_FIRST)
    if not header:
        raise UsageError(f"{path} is not a parity.csv: it has no header with {', '.join(_NEEDED)}.")
    names = [name.lower() for name in _plain(header.names)]
    rows: dict[tuple[str, str], Earlier] = {}
    for line, fields in rows_under(header, lines, path):
        row = _parse(dict(zip(names, _plain(fields), strict=False)), f"{path}, line {line}")
        if rows.setdefault((row.cell, row.check), row).status != row.status:
            raise UsageError(f"{path}, line {line}: a second, different status. Keep one.")
    if not rows:
        raise UsageError(f"{path} has no rows.")
    return tuple(rows.values())


def _plain(fields: list[str]) -> list[str]:
    """The fields without the mark that keeps a spreadsheet from running a field as a formula."""
    return [field.strip().removeprefix("'") for field in fields]


def _parse(fields: dict[str, str], place: str) -> Earlier:
    cell, check, status = (fields.get(name, "").lower() for name in _NEEDED)
    if not (cell and check and status):
        raise UsageError(f"{place}: its cell, check or status is empty. Remove the line, or fill them in.")
    if status not in list(Status):
        raise UsageError(f"{place}: {unknown('status', status, list(Status))}")
    ratio = _number(fields.get("ratio", ""), place)
    return Earlier(cell=cell, check=check, status=Status(status), ratio=ratio)


def _number(text: str, place: str) -> float | None:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        # "1,234" may have a decimal comma or a thousands separator. An earlier ratio decides no verdict, so
        # it is dropped and not guessed.
        return None
    try:
        return float(text.replace(",", "" if "." in text else ".")) if text else None
    except ValueError:
        raise UsageError(f"{place}: the ratio {text!r} is not a number. Save it without a format.") from None
