"""The parity table of one model, and the wording that the terminal and the Markdown share."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from runners.result import SHARED_GPU, CellResult, CheckResult, Status

LEGEND = "A pass shows its largest ratio of error to the measured floor, over the limit."
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_BREAKS = re.compile(r"[\t\n\r\x85\u2028\u2029]+")


def printable(text: str) -> str:
    """The text without colour codes, and with other control characters replaced, so that none acts."""
    return _CONTROL.sub("?", _COLOUR.sub("", text))


def one_line(text: str) -> str:
    return text if text.isprintable() else printable(_BREAKS.sub(" ", text))


@dataclass(frozen=True)
class Grid:
    title: str
    dtypes: list[str]
    rows: dict[tuple[str, str], dict[str, CellResult | None]]  # (backend, layout): each dtype: result


def grids(results: Sequence[CellResult]) -> list[Grid]:
    by_model: dict[str, list[CellResult]] = {}
    for result in results:
        axes = result.axes
        model = f"{axes.model} (miniature)" if result.miniature else axes.model
        title = ", ".join(filter(None, [model, f"{axes.input} input", axes.variant]))
        by_model.setdefault(title, []).append(result)
    return [_grid(title, group) for title, group in by_model.items()]


def _grid(title: str, results: list[CellResult]) -> Grid:
    backends = list(dict.fromkeys(result.axes.backend for result in results))
    grid = Grid(title, list(dict.fromkeys(result.axes.dtype for result in results)), {})
    for result in sorted(results, key=lambda result: backends.index(result.axes.backend)):
        axes = result.axes
        grid.rows.setdefault((axes.backend, axes.layout), dict.fromkeys(grid.dtypes))[axes.dtype] = result
    return grid


def cell_text(result: CellResult) -> str:
    return _verdict_text(result) + (" (shared)" if result.device == SHARED_GPU else "")


def _verdict_text(result: CellResult) -> str:
    status = result.status
    alike = [check for check in result.checks if check.status is status]
    if status is Status.PASS:
        measured = [(check.ratio, check.limit) for check in alike if check.ratio is not None and check.limit]
        ratio = max(measured, key=lambda pair: pair[0] / pair[1], default=None)
        skipped = sum(check.status is Status.SKIP for check in result.checks)
        text = f"pass {ratio[0]:.1f}/{ratio[1]:g}" if ratio else "pass"
        return f"{text}, {skipped} skipped" if skipped else text
    if status in (Status.UNSUPPORTED, Status.SKIP):
        return status
    word = status if status is Status.XFAIL else status.upper()
    if not status.measured and all(check.status in (status, Status.UNSUPPORTED) for check in result.checks):
        return word
    names = [check.check for check in alike]
    return f"{word} {', '.join(names)}" if len(names) < 4 else f"{word} {names[0]} +{len(names) - 1}"


def cell_name(result: CellResult) -> str:
    return " ".join(filter(None, vars(result.axes).values()))


def status_and_place(check: CheckResult) -> str:
    return f"{check.status} at {check.where}" if check.where else check.status


def figures(check: CheckResult) -> str:
    shown = {"ratio": check.ratio, "limit": check.limit}
    if check.status is not Status.PASS:
        shown |= {
            "error": check.error if check.floor else None,
            "floor": check.floor,
            "max abs": check.max_abs,
            "mean abs": check.mean_abs,
        }
    return ", ".join([f"{name} {value:.3g}" for name, value in shown.items() if value is not None])


def same_failures(checks: Sequence[CheckResult]) -> list[tuple[str, CheckResult]]:
    """Groups the checks that failed alike, so that one crash is reported once and not for each check."""
    grouped: dict[tuple[object, ...], list[CheckResult]] = {}
    for check in checks:
        grouped.setdefault((check.status, check.reason, check.where, check.ratio), []).append(check)
    return [(", ".join(check.check for check in group), group[0]) for group in grouped.values()]


def command(arguments: Iterable[str]) -> str:
    return shlex.join(["python", "-m", "matrix", *arguments])


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def count_of(pairs: Sequence[tuple[CellResult, CheckResult]]) -> str:
    """Such as "3 cells", or "grads, step in 3 cells" if only some of their checks are meant."""
    cells = {result.id: result for result, _ in pairs}
    number = counted(len(cells), "cell")
    if len(pairs) == sum(len(result.checks) for result in cells.values()):
        return number
    return f"{', '.join(dict.fromkeys(check.check for _, check in pairs))} in {number}"
