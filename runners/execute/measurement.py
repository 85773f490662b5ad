"""What the jobs of one attempt at a cell have found so far."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runners.cell import Cell, Check
from runners.jobs.outputs import RankReport, Verdicts, read_reports
from runners.launch.launcher import JobFailed
from runners.notes import not_tested, not_witnessed
from runners.result import CheckResult, Status


@dataclass
class Measurement:
    results: dict[str, CheckResult] = field(default_factory=dict)
    judged: Verdicts = field(default_factory=Verdicts)  # what the judge found besides the results
    engine: dict[str, str] = field(default_factory=dict)
    tf32: bool | None = None
    lowered_scale: float | None = None  # the loss scale that a run fell back on
    failed_log: Path | None = None
    notes: tuple[str, ...] = ()

    def add(self, results: Iterable[CheckResult]) -> None:
        """A check keeps its first result."""
        for result in results:
            self.results.setdefault(result.check, result)

    def add_verdicts(self, verdicts: Verdicts) -> None:
        self.add(verdicts.checks)
        self.notes += verdicts.notes
        self.judged = verdicts

    def read_reports(self, cell: Cell, folder: Path, checks: Sequence[Check]) -> None:
        """Takes in the ranks' reports. Raises `JobFailed` if they did not test what the cell names."""
        reports = read_reports(folder, cell.layout.num_ranks)
        for report in reports:
            self.engine = report.engine | self.engine
        self.notes += tuple(dict.fromkeys(note for report in reports for note in report.notes))
        self._list_fusions(cell, reports)
        self._list_interpreted(cell, reports)
        if any(report.tf32 != self.tf32 for report in reports):
            raise JobFailed(Status.ERROR, _other_tf32(in_floor=bool(self.tf32)))
        for name, error in reports[0].unread_options.items():
            if all(name in report.unread_options for report in reports):
                raise JobFailed(Status.ERROR, error)
        objections = {where: what for report in reports for where, what in report.objections.items()}
        if objections:
            reason = "; ".join(list(dict.fromkeys(objections.values()))[:3])
            where = next(iter(objections))
            self.add([CheckResult(check=checks[0], status=Status.FAIL, where=where, reason=reason)])
        self._require_hooks(cell, reports)

    def _list_fusions(self, cell: Cell, reports: Sequence[RankReport]) -> None:
        """A kernel counts if any rank ran it: only the last stage has the loss."""
        turned_on = list(dict.fromkeys(name for report in reports for name in report.fusions))
        ran = [name for name in turned_on if any(report.fusions.get(name) for report in reports)]
        idle = [name for name in turned_on if name not in ran]
        if turned_on:
            self.engine.setdefault("fusions", " ".join(ran))
        if idle:
            self.notes += (not_witnessed(cell.backend.in_notes, ", ".join(idle), "no kernel was called"),)

    def _list_interpreted(self, cell: Cell, reports: Sequence[RankReport]) -> None:
        kernels = sorted({name for report in reports for name in report.interpreted.kernels})
        stand_ins = sorted({name for report in reports for name in report.interpreted.stand_ins})
        if kernels:
            self.engine.setdefault("interpreted_kernels", " ".join(kernels))
            note = (
                f"The Triton kernels of {cell.backend.in_notes} ran in the interpreter, which tests no "
                "compiled code, no race, no TF32, and only the smallest config of an autotuner."
            )
            self.notes += (not_tested(note),)
        for function in stand_ins:
            self.notes += (not_tested(f"libdevice's {function} needs a GPU: NumPy stood in for it."),)

    def _require_hooks(self, cell: Cell, reports: Sequence[RankReport]) -> None:
        backend = cell.backend
        for name in backend.hooks:
            if not any(name in report.called for report in reports):
                fate = "names no module" if name in backend.taps else "was never called"
                raise JobFailed(Status.ERROR, f"{name} {fate} on any rank, so it was not tested")
        # A stage may lack the module, so this is no error. But it may be a patch that missed some ranks.
        for name in backend.must_call:
            idle = ", ".join(str(rank) for rank, report in enumerate(reports) if name not in report.called)
            if idle:
                where = f"{backend.name} at {cell.layout.name}"
                self.notes += (
                    not_tested(f"In {where}, {name} was not called on rank {idle}, so not tested there."),
                )


def _other_tf32(in_floor: bool) -> str:
    user, other = ("the floor", "the ranks") if in_floor else ("the ranks", "the floor")
    return (
        f"{user} used TF32 and {other} did not, so they cannot be compared. To set it for both, "
        f"give the backend file env: {{TORCH_ALLOW_TF32_CUBLAS_OVERRIDE: {int(not in_floor)}}}"
    )
