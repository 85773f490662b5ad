"""Cuts a failing cell down for as long as the same check fails."""

import math
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from matrix.hunting.cuts import Cut, cuts
from matrix.hunting.trials import Trials
from matrix.planning.cell.backends import removable
from matrix.planning.rerun import as_typed
from matrix.planning.workload import Workload
from reports.formats.shrunk import Outcome, Shrunk, Try
from runners.backends.spec import spec_of
from runners.cell import Cell
from runners.declared.check_specs import IDENTICAL
from runners.errors import UsageError
from runners.result import CellResult, CheckResult, Status

# A small batch makes ratios noisy, so a cut must leave the ratio this many times its limit.
MARGIN = 2


class NotReproduced(Exception):
    pass


@dataclass(frozen=True)
class Case:
    workload: Workload
    result: CellResult
    check: CheckResult

    @property
    def cell(self) -> Cell:
        return self.workload.selected[0].cell


class Shrinker:
    def __init__(
        self, failure: CheckResult, trials: Trials, out: Path, on_try: Callable[[Try], None]
    ) -> None:
        self.failure, self.trials, self.out, self.on_try = failure, trials, out, on_try
        self._cases: dict[str, Case] = {}  # by command

    def shrink(self, original: CellResult) -> Shrunk:
        case = self._reproduce(original)
        while True:
            # A cut that was refused may succeed after others, so the last round changes nothing.
            start, refused = case, dict[str, Try]()
            while cut := next((each for each in cuts(case.cell) if each.name not in refused), None):
                smaller, tried = self._try(case, cut)
                self.on_try(tried)
                if smaller:
                    case = smaller
                else:
                    refused[cut.name] = tried
            if case is start:
                return Shrunk(original, case.result, case.check, list(refused.values()))

    def _reproduce(self, original: CellResult) -> Case:
        words = shlex.split(original.rerun)[3:]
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
        words = [*shlex.split(case.result.rerun)[3:], *(f"{key}={to}" for key, to in cut.settings.items())]
        without = [*(case.workload.requests[0].settings.without or ()), *cut.without]
        try:
            smaller = self._run(self._plan_without(words, without))
        except UsageError as error:
            return None, Try(cut.name, cut.need, Outcome.UNCLEAR, str(error))
        outcome, check = self._outcome(smaller.check), smaller.check
        if outcome is Outcome.FAILS and smaller.result.rerun == case.result.rerun:
            outcome = Outcome.UNCLEAR
        remark = f"{check.status}: {check.reason}" if outcome is Outcome.UNCLEAR else ""
        return smaller if outcome is Outcome.FAILS else None, Try(cut.name, cut.need, outcome, remark)

    def _plan_without(self, words: list[str], without: Sequence[str]) -> Workload:
        """Also without the options that the cut leaves idle, which would make the cell an `error`."""
        workload = self._plan([*words, "without=null"])
        present, gone = removable(workload.selected[0].cell.backend), dict[str, None]()
        while True:
            cell = workload.selected[0].cell
            file = cell.backend.options_file
            idle = spec_of(cell.backend).idle_options(cell).keys() - (file.reading.spellings if file else {})
            if not (more := [name for name in present if name not in gone and name in {*without, *idle}]):
                return workload
            gone |= dict.fromkeys(more)
            workload = self._plan([*words, f"without={as_typed(tuple(gone))}"])

    def _plan(self, words: list[str]) -> Workload:
        workload = self.trials.plan(words)
        if len(workload.selected) > 1:
            raise UsageError("the backend's `vary` has no such row")
        return workload

    def _run(self, workload: Workload) -> Case:
        if (command := workload.selected[0].rerun) not in self._cases:
            (result,) = self.trials.run(workload, self.out / f"try{len(self._cases)}")
            check = next(each for each in result.checks if each.check == self.failure.check)
            self._cases[command] = Case(workload, result, check)
        return self._cases[command]

    def _outcome(self, check: CheckResult) -> Outcome:
        failure = self.failure
        if check.status in (Status.PASS, Status.XPASS):
            return Outcome.UNCLEAR if check.first_ratio else Outcome.PASSES
        if not failure.status.measured:
            is_same = check.status is failure.status and _wording(check) == _wording(failure)
            return Outcome.FAILS if is_same else Outcome.UNCLEAR
        is_clear = check.status is Status.FAIL and _excess(check) >= min(MARGIN, _excess(failure))
        return Outcome.FAILS if is_clear else Outcome.UNCLEAR


def _excess(check: CheckResult) -> float:
    if check.ratio is None or not check.limit or math.isnan(check.ratio):
        return math.inf
    return check.ratio / check.limit


def _wording(check: CheckResult) -> str:
    """The same crash, whatever the rank, the sizes and the layout that it reloads into."""
    return re.sub(r", rank \d+|\(while reloading.*|[-\d.,\[\]() ]+", "", check.reason)[:80]
