"""Cuts a failing cell down for as long as the same check fails."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from matrix.hunting.cuts import Cut, cuts
from matrix.hunting.trials import Trials
from matrix.planning.cell.backends import removable
from matrix.planning.planner import Task
from matrix.planning.rerun import as_typed
from matrix.planning.workload import Workload
from reports.formats.shrunk import CutOutcome, Shrunk, Try
from reports.older_results import arguments_of
from runners.backends.spec import spec_of
from runners.declared.check_specs import IDENTICAL
from runners.errors import UsageError
from runners.result import CellResult, CheckResult, Status

# A small batch makes ratios noisy, so a cut must leave the ratio this many times its limit.
MARGIN = 2


class NotReproduced(Exception):
    """The check does not fail when it is run again alone."""


@dataclass(frozen=True)
class Case:
    """A cell that was run, with the check that is being shrunk."""

    task: Task
    without: tuple[str, ...]
    result: CellResult
    check: CheckResult


@dataclass
class Shrinker:
    failure: CheckResult
    trials: Trials
    out: Path
    on_try: Callable[[Try], None]
    _cases: dict[str, Case] = field(default_factory=dict)  # by command

    def shrink(self, original: CellResult) -> Shrunk:
        case = self._reproduce(original)
        while True:
            # A cut that was refused may succeed after others, so the last round changes nothing.
            start = case
            refused: dict[str, Try] = {}
            while cut := next((cut for cut in cuts(case.task.cell) if cut.name not in refused), None):
                smaller, tried = self._try(case, cut)
                self.on_try(tried)
                if smaller:
                    case = smaller
                else:
                    refused[cut.name] = tried
            if case is start:
                return Shrunk(original, case.result, case.check, list(refused.values()))

    def _reproduce(self, original: CellResult) -> Case:
        words = arguments_of(original)
        if self.failure.check != IDENTICAL:
            words += [f"checks=[{self.failure.check}]", "against=null"]
        if self.failure.status is Status.XFAIL:
            words.append("known_faults=false")
        case = self._run(self._plan(words))
        if case.check.status is not (Status.FAIL if self.failure.status.measured else self.failure.status):
            raise NotReproduced(
                f"Run alone, {self.failure.check} is now {case.check.status}"
                f"{f' ({case.check.reason})' if case.check.reason else ''}, so there is nothing to shrink. "
                f"The command was: {case.result.rerun}"
            )
        self.failure = case.check
        return case

    def _try(self, case: Case, cut: Cut) -> tuple[Case | None, Try]:
        words = [*case.task.arguments, *(f"{key}={to}" for key, to in cut.settings.items())]
        try:
            smaller = self._run(self._plan_without(words, [*case.without, *cut.without]))
        except UsageError as error:
            return None, Try(cut.name, cut.need, CutOutcome.UNCLEAR, str(error))
        outcome = self._outcome(smaller.check)
        if outcome is CutOutcome.FAILS and smaller.result.rerun == case.result.rerun:
            outcome = CutOutcome.UNCLEAR
        remark = f"{smaller.check.status}: {smaller.check.reason}" if outcome is CutOutcome.UNCLEAR else ""
        return smaller if outcome is CutOutcome.FAILS else None, Try(cut.name, cut.need, outcome, remark)

    def _plan_without(self, words: list[str], without: Sequence[str]) -> Workload:
        """Plans the cell without these names, nor the options left idle, which would be an `error`."""
        workload = self._plan([*words, "without=null"])
        present = removable(workload.selected[0].cell.backend)
        gone: dict[str, None] = {}
        while True:
            cell = workload.selected[0].cell
            file = cell.backend.options_file
            idle = spec_of(cell.backend).idle_options(cell).keys() - (file.reading.spellings if file else {})
            more = [name for name in present if name not in gone and name in {*without, *idle}]
            if not more:
                return workload
            gone |= dict.fromkeys(more)
            workload = self._plan([*words, f"without={as_typed(tuple(gone))}"])

    def _plan(self, words: list[str]) -> Workload:
        workload = self.trials.plan(words)
        if len(workload.selected) > 1:
            raise UsageError("the backend's `vary` has no such row")
        return workload

    def _run(self, workload: Workload) -> Case:
        task = workload.selected[0]
        if task.rerun not in self._cases:
            (result,) = self.trials.run(workload, self.out / f"try{len(self._cases)}")
            check = next(check for check in result.checks if check.check == self.failure.check)
            self._cases[task.rerun] = Case(task, workload.requests[0].settings.without or (), result, check)
        return self._cases[task.rerun]

    def _outcome(self, check: CheckResult) -> CutOutcome:
        failure = self.failure
        if check.status in (Status.PASS, Status.XPASS):
            return CutOutcome.UNCLEAR if check.first_ratio else CutOutcome.PASSES
        if not failure.status.measured:
            is_same = check.status is failure.status and _wording(check) == _wording(failure)
            return CutOutcome.FAILS if is_same else CutOutcome.UNCLEAR
        is_clear = check.status is Status.FAIL and _excess(check) >= min(MARGIN, _excess(failure))
        return CutOutcome.FAILS if is_clear else CutOutcome.UNCLEAR


def _excess(check: CheckResult) -> float:
    if check.ratio is None or not check.limit or math.isnan(check.ratio):
        return math.inf
    return check.ratio / check.limit


def _wording(check: CheckResult) -> str:
    """The same crash, whatever the rank, the sizes and the layout that it reloads into."""
    return re.sub(r"[-\d.,\[\]() ]+", "", check.symptom)[:80]
