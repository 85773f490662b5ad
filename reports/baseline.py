"""What changed since an earlier run."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from reports.grid import status_and_place
from runners.base.records import Record
from runners.result import CellResult, CheckResult, Status

_HEADINGS = (
    "Newly failing",
    "No longer measured",
    "Fixed",
    "Ratio more than doubled",
    "Other",
    "Added",
    "Gone",
)
# A ratio under 1 is within rounding noise and can double by chance, so that is not reported.
_LEAST_NOTABLE_RATIO = 1.0
Changes = dict[tuple[str, str], list[str]]  # the checks that changed alike, by their cell and what changed


class Earlier(Record):
    cell: str
    check: str
    status: Status
    ratio: float | None


class Baseline(Record):
    name: str
    rows: tuple[Earlier, ...]
    versions: dict[str, dict[str, str]]  # by backend; a CSV has none


@dataclass(frozen=True)
class BaselineDiff:
    name: str
    changes: dict[str, Changes]  # by heading
    versions: list[str]


def versions_by_backend(results: Iterable[CellResult]) -> dict[str, dict[str, str]]:
    return {result.axes.backend: result.versions for result in results if result.versions}


def compare(baseline: Baseline, results: Sequence[CellResult], elsewhere: Collection[str]) -> BaselineDiff:
    """The changes since the baseline. `elsewhere` are the cells that other shards run."""
    earlier = {(row.cell, row.check): row for row in baseline.rows if row.cell not in elsewhere}
    changes: dict[str, Changes] = {heading: {} for heading in _HEADINGS}
    for result in results:
        for check in result.checks:
            if change := _change(earlier.pop((result.id, check.check), None), check):
                heading, what = change
                changes[heading].setdefault((result.id, what), []).append(check.check)
    for row in earlier.values():
        changes["Gone"].setdefault((row.cell, f"was {row.status}"), []).append(row.check)
    found = {heading: listed for heading, listed in changes.items() if listed}
    return BaselineDiff(baseline.name, found, _version_changes(baseline, results))


def by_cell(changes: Changes) -> list[tuple[str, str]]:
    return [(cell, f"{', '.join(checks)}: {what}") for (cell, what), checks in changes.items()]


def _change(before: Earlier | None, now: CheckResult) -> tuple[str, str] | None:
    """The heading under which the check is listed, and what changed."""
    if before is None:
        return "Added", str(now.status)
    what = f"{before.status} → {status_and_place(now) if now.status is Status.FAIL else now.status}"
    if before.status.measured and now.status in (Status.UNJUDGED, Status.SKIP, Status.UNSUPPORTED):
        return "No longer measured", f"{what}: {now.reason}"
    if before.status is Status.UNJUDGED and now.status is not Status.UNJUDGED:
        # It was not known to be wrong, so a pass is no fix.
        return "Newly failing" if now.status.fails_run() else "Other", what
    if before.status is Status.XFAIL and now.status is Status.XPASS:
        return "Fixed", what
    met_known_fault = before.status is Status.PASS and now.status is Status.XFAIL
    if met_known_fault or (now.status.fails_run() and not before.status.fails_run()):
        return "Newly failing", what
    if now.status is Status.PASS and (before.status.fails_run() or before.status is Status.XFAIL):
        return "Fixed", what
    if now.status is not before.status:
        return "Other", what
    ratio = now.first_ratio or now.ratio
    if before.ratio is not None and ratio and ratio > max(2 * before.ratio, _LEAST_NOTABLE_RATIO):
        return "Ratio more than doubled", f"{before.ratio:.3g} → {ratio:.3g}"
    return None


def _version_changes(baseline: Baseline, results: Sequence[CellResult]) -> list[str]:
    if not baseline.versions:
        return ["The baseline records no versions. Give its folder, not its CSV, to see which changed."]
    users: dict[str, list[str]] = {}
    for backend, now in versions_by_backend(results).items():
        before = baseline.versions.get(backend, now)
        for name in dict.fromkeys([*before, *now]):
            if before.get(name) != now.get(name):
                line = f"{name} {before.get(name, 'absent')} → {now.get(name, 'absent')}"
                users.setdefault(line, []).append(backend)
    return [f"{line} ({', '.join(backends)})" for line, backends in users.items()] or ["No version changed."]
