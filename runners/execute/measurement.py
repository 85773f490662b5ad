"""What the jobs of one cell have found so far."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from runners.cell import Cell, Check
from runners.jobs.specs import RankReport, StrongerRun, Verdicts
from runners.launch.launcher import JobFailed
from runners.result import CheckResult, DtypeCost, Status


@dataclass
class Measurement:
    results: dict[str, CheckResult] = field(default_factory=dict)
    engine: dict[str, str] = field(default_factory=dict)
    dtype_cost: DtypeCost | None = None
    tf32: bool | None = None
    num_positions: int | None = None
    num_trained_positions: int | None = None
    without_dropout: bool = False
    lowered_scale: float | None = None  # the loss scale that a run fell back on
    has_nan_forward: bool = False
    stronger_run: StrongerRun | None = None
    failed_log: Path | None = None
    notes: tuple[str, ...] = ()

    def add(self, results: Iterable[CheckResult]) -> None:
        for result in results:
            self.results.setdefault(result.check, result)

    def add_verdicts(self, verdicts: Verdicts) -> None:
        self.add(verdicts.checks)
        self.notes += verdicts.notes
        self.dtype_cost, self.num_positions = verdicts.dtype_cost, verdicts.num_positions
        self.without_dropout, self.has_nan_forward = verdicts.without_dropout, verdicts.has_nan_forward
        self.num_trained_positions, self.stronger_run = verdicts.num_trained_positions, verdicts.stronger_run

    def read_reports(self, cell: Cell, folder: Path, checks: tuple[Check, ...]) -> None:
        reports = [RankReport.read(folder / f"rank{rank}.json") for rank in range(cell.layout.num_ranks)]
        for report in reports:
            self.engine = report.engine | self.engine
        self.notes += tuple(dict.fromkeys(note for report in reports for note in report.notes))
        self._list_fusions(cell, reports)
        if any(report.tf32 != self.tf32 for report in reports):
            raise JobFailed(Status.ERROR, _other_tf32(in_floor=bool(self.tf32)))
        for name, error in reports[0].unread_options.items():
            if all(name in report.unread_options for report in reports):
                raise JobFailed(Status.ERROR, error)
        if objections := {where: what for report in reports for where, what in report.objections.items()}:
            where, reason = next(iter(objections)), "; ".join(list(dict.fromkeys(objections.values()))[:3])
            failure = CheckResult(check=checks[0], status=Status.FAIL, where=where, reason=reason)
            self.add([failure])
        called = {name for report in reports for name in report.called}
        if uncalled := [name for name in cell.backend.hooks if name not in called]:
            fate = "names no module" if uncalled[0] in cell.backend.taps else "was never called"
            raise JobFailed(Status.ERROR, f"{uncalled[0]} {fate} on any rank, so it was not tested")
        # A stage may lack the module, so this is no error. But it may be a patch that missed some ranks.
        for name in cell.backend.must_call:
            if idle := [str(rank) for rank, report in enumerate(reports) if name not in report.called]:
                where = f"{cell.backend.name} at {cell.layout.name}"
                note = f"In {where}, {name} was not called on rank {', '.join(idle)}, so not tested there."
                self.notes += (note,)

    def _list_fusions(self, cell: Cell, reports: list[RankReport]) -> None:
        """A kernel counts if any rank ran it: only the last stage has the loss."""
        turned_on = list(dict.fromkeys(name for report in reports for name in report.fusions))
        ran = [name for name in turned_on if any(report.fusions.get(name) for report in reports)]
        if turned_on:
            self.engine.setdefault("fusions", " ".join(ran))
        if idle := [name for name in turned_on if name not in ran]:
            where = cell.backend.in_notes
            self.notes += (f"Not witnessed on {where}, since no kernel was called: {', '.join(idle)}.",)


def _other_tf32(in_floor: bool) -> str:
    user, other = ("the floor", "the ranks") if in_floor else ("the ranks", "the floor")
    return (
        f"{user} used TF32 and {other} did not, so they cannot be compared. To set it for both, "
        f"give the backend file env: {{TORCH_ALLOW_TF32_CUBLAS_OVERRIDE: {int(not in_floor)}}}"
    )
