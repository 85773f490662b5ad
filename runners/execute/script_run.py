"""Runs a script's jobs in order: the ranks, the reference for what they trained on, the judge."""

import shutil
from dataclasses import replace
from pathlib import Path

from runners.confinement import journal
from runners.execute.cell_run import CellRun
from runners.jobs.specs import FloorSettings, RankReport, Replayed, ReplayJob, ScriptJob, progress_file
from runners.launch.gpu import tf32
from runners.launch.launcher import JobFailed
from runners.result import Status


class ScriptRun(CellRun):
    def _run_jobs(self, weights: Path) -> None:
        ranks, reference = self.work / "ranks", self.work / "reference"
        uses_tf32 = self._run_with_its_own_precision(weights, ranks)
        if uses_tf32 != tf32.is_asked_for(self.clean.env):
            self.clean = replace(self.clean, env={**self.clean.env, **tf32.asking(uses_tf32)})
        job = ReplayJob(
            folder=reference, cell=self.cell, device=self.clean.device, weights=weights, ranks=ranks
        )
        self._launch("replay", job, self.clean)
        replayed = Replayed.read(reference / "replayed.json")
        self.measurement.add(replayed.results)
        if all(check in self.measurement.results for check in self.cell.runnable):
            return
        self.cell = replayed.cell
        self.measurement.tf32 = FloorSettings.read(reference / "settings.json").tf32
        self.measurement.read_reports(self.cell, ranks, self.cell.runnable)
        self.measurement.notes += replayed.notes
        self._judge(weights, reference)

    def _record_tensors(self, weights: Path) -> None:
        self.measurement.tf32 = self._run_with_its_own_precision(weights, self.work / "ranks")
        self.measurement.read_reports(self.cell, self.work / "ranks", self.cell.runnable)

    def _run_with_its_own_precision(self, weights: Path, folder: Path) -> bool:
        """Returns whether the script used TF32, as Trainer does under `--tf32` or `--torch_compile`."""
        self._run_script(weights, folder)
        if self._reports_tf32(folder) and not tf32.is_asked_for(self.cell.backend.env):
            # Our defaults overruled it, and CUDA's libraries read those once in a process.
            shutil.rmtree(folder)
            self.engine = replace(self.engine, env={**self.engine.env, **tf32.asking(True)})
            self._run_script(weights, folder)
        return self._reports_tf32(folder)

    def _reports_tf32(self, folder: Path) -> bool:
        ranks = range(self.cell.layout.num_ranks)
        return any(RankReport.read(folder / f"rank{rank}.json").tf32 for rank in ranks)

    def _run_script(self, weights: Path, folder: Path) -> None:
        num_ranks = self.cell.layout.num_ranks
        job = ScriptJob(
            folder=folder,
            cell=self.cell,
            device=self.engine.device,
            weights=weights,
            shares_gpus=self.engine.shares_gpus(num_ranks),
        )
        try:
            self._launch("ranks", job, self.engine, num_ranks)
        except JobFailed as failure:
            if failure.status is not Status.TIMEOUT:
                raise
            progress = progress_file(folder, 0)
            where = progress.read_text() if progress.exists() else "before it started"
            reason = f"the script hangs {where}, or needs a longer timeout=; the logs hold its stacks"
            reason = ". ".join([reason, *journal.notes(folder, self.cell.backend.name)])
            raise JobFailed(Status.ERROR, reason, failure.log) from None
