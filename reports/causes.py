"""Groups the cells that fail alike, so that a report has one entry for each cause."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from reports.sharing import Sharing
from runners.result import CellResult, CheckResult, Status

Failure = tuple[CellResult, list[CheckResult]]
_NUMBER = re.compile(r"\b\d+(\.\d+)?(e[-+]?\d+)?\b|(?<=step)\d+")
_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


@dataclass(frozen=True)
class FailureGroup:
    cells: Sequence[CellResult]
    shared: str  # what the cells have in common, in words
    where: str
    example: CellResult  # the simplest of the cells
    checks: Sequence[CheckResult]  # the example's that fail

    @property
    def title(self) -> str:
        return f"{self.shared}, at {self.where}" if self.where and len(self.cells) > 1 else self.shared

    @property
    def gist(self) -> str:
        first = self.checks[0]
        return textwrap.shorten(f"{first.check} {first.status}: {first.reason}", 160, placeholder=" ...")


def group_failures(failing: Sequence[Failure], results: Sequence[CellResult]) -> list[FailureGroup]:
    """The groups, largest first. A cell goes by its first check that fails, which explains the rest."""
    if not failing:
        return []
    groups: dict[tuple[str, ...], list[Failure]] = {}
    for result, checks in failing:
        groups.setdefault(_key(result, checks[0]), []).append((result, checks))
    sharing = Sharing(results if len(groups) < len(failing) else ())
    tried: dict[str, set[str]] = {key[0]: set() for key in groups}
    for result in results:
        for check in result.checks:
            if check.check in tried and check.status is not Status.UNSUPPORTED:
                tried[check.check].add(result.id)
    causes = []
    for (name, _, any_index, _), group in groups.items():
        cells = [result for result, _ in group]
        places = {checks[0].where for _, checks in group}
        example, checks = min(group, key=lambda failure: _complexity(failure[0]))
        where = places.pop() if len(places) == 1 else any_index
        causes.append(FailureGroup(cells, sharing.describe(cells, tried[name]), where, example, checks))
    return sorted(causes, key=lambda cause: -len(cause.cells))


def _key(result: CellResult, check: CheckResult) -> tuple[str, ...]:
    symptom = _NUMBER.sub("#", check.symptom.replace(result.id, ""))
    return check.check, check.status, _INDEX.sub("*", check.where), symptom


def _complexity(result: CellResult) -> tuple[int, ...]:
    axes = result.axes
    return axes.layout.count("_"), axes.layout != "single", axes.backend.count("+"), axes.dtype != "fp32"
