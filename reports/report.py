"""A run's results, with the verdict that follows from them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from reports.baseline import Baseline, BaselineDiff, compare
from reports.causes import FailureGroup, group_failures
from reports.grid import counted
from reports.older_results import upgraded
from runners.notes import NoteKind
from runners.result import SEVERITY, SHARED_GPU, CellResult, CheckResult, Status


@dataclass(eq=False)
class Report:
    title: str
    results: Sequence[CellResult]
    named_checks: Sequence[str] = ()
    require_all: bool = False
    planned_elsewhere: frozenset[str] = frozenset()  # the cells of other shards
    interrupted: bool = False
    baseline: Baseline | None = None

    def __post_init__(self) -> None:
        self.results = [upgraded(result) for result in self.results]

    @property
    def is_shard(self) -> bool:
        """Whether other shards run part of the sweep. If so, they may measure what this one does not."""
        return bool(self.planned_elsewhere)

    @cached_property
    def comparison(self) -> BaselineDiff | None:
        return compare(self.baseline, self.results, self.planned_elsewhere) if self.baseline else None

    @cached_property
    def _regressed(self) -> set[tuple[str, str]]:
        """The (cell, check) pairs that passed in the baseline and do not now. Even a skip fails the run."""
        earlier = self.baseline.rows if self.baseline else ()
        passed = {(row.cell, row.check) for row in earlier if row.status is Status.PASS}
        return passed & {(result.id, check.check) for result, check in self._not_passed}

    @cached_property
    def _not_passed(self) -> list[tuple[CellResult, CheckResult]]:
        return [(result, check) for result, check in self.rows() if check.status is not Status.PASS]

    def fails_run(self, result: CellResult, check: CheckResult) -> bool:
        return check.status.fails_run(self.require_all) or (result.id, check.check) in self._regressed

    def reason(self, result: CellResult, check: CheckResult) -> str:
        is_regressed = (result.id, check.check) in self._regressed
        is_only_by_baseline = is_regressed and not check.status.fails_run(self.require_all)
        return f"it passed in the baseline; now {check.reason}" if is_only_by_baseline else check.reason

    def rows(self) -> Iterator[tuple[CellResult, CheckResult]]:
        return ((result, check) for result in self.results for check in result.checks)

    @cached_property
    def failing(self) -> list[tuple[CellResult, list[CheckResult]]]:
        """The cells that fail the run, each with the checks that do. Measured failures come first."""
        found: dict[str, tuple[CellResult, list[CheckResult]]] = {}
        for result, check in self._not_passed:
            if self.fails_run(result, check):
                explained = check.but(reason=self.reason(result, check))
                found.setdefault(result.id, (result, []))[1].append(explained)
        return sorted(found.values(), key=lambda pair: SEVERITY[pair[0].status])

    @cached_property
    def unmeasured(self) -> str | None:
        """Why the run proves less than it was asked to."""
        measured = {check.check for _, check in self.rows() if check.status.measured}
        if self.is_shard:
            return None
        if not measured:
            return "nothing was measured"
        cells = {result.id for result in self.results}
        if self.baseline and cells.isdisjoint(row.cell for row in self.baseline.rows):
            return "the baseline has none of these cells"
        if absent := [name for name in self.named_checks if name not in measured]:
            return f"{absent[0]} was asked for, but no cell measured it"
        return None

    @property
    def exit_code(self) -> int:
        if self.interrupted:
            return 130
        if self.failing:
            return 1
        return 2 if self.unmeasured else 0

    @property
    def has_passed(self) -> bool:
        return self.exit_code == 0 and bool(self.ran)

    @property
    def verdict(self) -> str:
        if self.exit_code == 0 and not self.has_passed:
            # An empty shard is no fault of the sweep, so it exits with 0. The merge judges the whole.
            return "NO VERDICT: this shard measured nothing"
        return {0: "PASS", 1: "FAIL", 2: f"NO VERDICT: {self.unmeasured}", 130: "INTERRUPTED"}[self.exit_code]

    @cached_property
    def counts(self) -> str:
        cells = _count((result.status for result in self.results), "cell")
        return f"{cells}. {_count((check.status for _, check in self.rows()), 'check')}."

    @cached_property
    def ran(self) -> list[CellResult]:
        return [result for result in self.results if any(check.status.measured for check in result.checks)]

    @cached_property
    def causes(self) -> list[FailureGroup]:
        return group_failures(self.failing, self.results)

    @cached_property
    def notes(self) -> dict[str, NoteKind]:
        """The notes of all cells, each once, with their kinds."""
        return {
            note: kind
            for result in self.results
            for note, kind in zip(result.notes, result.note_kinds or (), strict=True)
        }

    def environments(self) -> list[str]:
        """Each device and set of versions, with the backends that ran on it where there are several."""
        users: dict[str, dict[str, None]] = defaultdict(dict)
        for result in self.results:
            if result.versions:
                versions = ", ".join(f"{name} {version}" for name, version in result.versions.items())
                device = "cuda" if result.device == SHARED_GPU else result.device
                users[f"{device} ({result.device_name}); {versions}"][result.axes.backend] = None
        return [
            line if len(users) == 1 else f"{', '.join(backends)}: {line}" for line, backends in users.items()
        ]

    def reasons(self, *statuses: Status) -> dict[str, list[tuple[CellResult, CheckResult]]]:
        """The checks with these statuses, by reason."""
        grouped: dict[str, list[tuple[CellResult, CheckResult]]] = {}
        for result, check in self._not_passed:
            if check.status in statuses:
                for reason in check.faults or [check.foreseen or check.reason]:
                    grouped.setdefault(reason, []).append((result, check))
        return grouped


def _count(statuses: Iterable[Status], noun: str) -> str:
    counts = Counter(statuses)
    parts = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
    return counted(counts.total(), noun) + (f": {parts}" if parts else "")
