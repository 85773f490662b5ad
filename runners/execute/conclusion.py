"""Makes a cell's result of what was measured. `runners.privacy` blanks it on its way to `out`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runners.cell import Cell, Check
from runners.execute.measurement import Measurement
from runners.obstacles import Unjudged, way_out
from runners.result import CellResult, CheckResult, Status

_LOG_TAIL_LINES, _LOG_TAIL_BYTES = 30, 6000
# These would make up most of result.json. They follow from the model's config and the backend's file, and a
# check names the known fault that it met.
_BULKY: dict[str, Any] = {
    "model": {"traits": {"parameters", "config"}, "full_size": {"parameters", "config"}},
    "backend": {"known_faults"},
}


def left_out(reasons: Mapping[Check, str], others_run: bool) -> list[CheckResult]:
    """The results of the checks that this machine cannot run."""
    results = []
    for check, reason in reasons.items():
        # A cell that lost some of its checks must not pass on the others.
        status = Status.UNJUDGED if others_run or isinstance(reason, Unjudged) else Status.SKIP
        results.append(CheckResult(check=check, status=status, reason=str(reason)))
    return results


def concluded(result: CellResult, cell: Cell, measurement: Measurement, folder: Path) -> CellResult:
    by_check = dict(measurement.results)
    for status, reasons in (Status.UNSUPPORTED, cell.unsupported), (Status.UNJUDGED, cell.unjudged):
        for check, reason in reasons.items():
            by_check.setdefault(check, CheckResult(check=check, status=status, reason=reason))
    judged = measurement.judged
    return result.but(
        checks=_with_ways_out(cell, [by_check[check] for check in cell.checks]),
        engine=measurement.engine,
        tf32=measurement.tf32,
        notes=measurement.notes,
        num_positions=judged.num_positions,
        num_trained_positions=judged.num_trained_positions,
        without_dropout=judged.without_dropout,
        dtype_cost=judged.dtype_cost,
        cell=_as_data(cell),
        log_tail=tail_of(measurement.failed_log or folder / "rank0.log"),
    )


def _with_ways_out(cell: Cell, results: list[CheckResult]) -> tuple[CheckResult, ...]:
    """Ends the reason of each `unjudged` check with the line that leaves it out."""
    not_run = Status.UNJUDGED, Status.SKIP, Status.UNSUPPORTED
    judged = [result.check for result in results if result.status not in not_run]
    return tuple(
        result.but(reason=result.reason.rstrip(".")).with_aside(way_out(result.check, judged, cell.axes))
        if result.status is Status.UNJUDGED
        else result
        for result in results
    )


def _as_data(cell: Cell) -> dict[str, Any]:
    twin = cell.twin and _as_data(cell.twin)
    return cell.but(twin=None).model_dump(mode="json", exclude=_BULKY) | {"twin": twin}


def tail_of(log: Path) -> str:
    try:
        with log.open("rb") as file:
            start = file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
            text = file.read().decode(errors="replace")
    except OSError:
        return ""
    if start:
        # The end of a secret would not be recognised, so the line that was cut goes, or else its first word.
        text = text.partition("\n")[2] or re.sub(r"^\S*", "", text)
    return "\n".join(text.splitlines()[-_LOG_TAIL_LINES:])
