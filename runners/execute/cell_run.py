"""Runs a cell's jobs in order: reference, ranks, the ranks that reload, judge."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runners.backends.spec import spec_of
from runners.cell import Cell, Check
from runners.declared.check_specs import CHECK_SPECS, IDENTICAL
from runners.declared.phases import EVERY_STEP, MERGED, TRAINED, phase_file, step_phase
from runners.execute.caching.cache import Cache, contents_of
from runners.execute.caching.reference_key import reference_arguments
from runners.execute.measurement import Measurement
from runners.execute.sites import engine_site, reference_site
from runners.execute.sync_jobs import run_sync, sync_folders
from runners.jobs.specs import (
    BaseJob,
    Clip,
    FloorSettings,
    JudgeJob,
    MiniatureJob,
    RankJob,
    ReferenceJob,
    RestateJob,
    TwinFolders,
    Verdicts,
)
from runners.launch.launcher import JobFailed, Launcher
from runners.launch.site import Site
from runners.models.checkpoint.files import fingerprint
from runners.result import Status, unmeasured


class CellRun:
    def __init__(
        self, cell: Cell, folder: Path, launcher: Launcher, cache: Cache, site: Site, timeout: float
    ) -> None:
        self.twin: CellRun | None = None
        self.cell, self.folder, self.launcher, self.cache = cell, folder, launcher, cache
        self.work = folder / "work"
        self.site, self.clean, self.engine = site, reference_site(cell, site), engine_site(cell, site)
        self.seconds_left = timeout
        self.measurement = Measurement()

    def measure(self) -> Measurement:
        self.work.mkdir(parents=True)
        try:
            with self._weights() as weights:
                self._run_jobs(weights)
        except JobFailed as failure:
            self._record(failure, self.cell.runnable)
        finally:
            for run in filter(None, () if self.cell.dump else (self, self.twin)):
                shutil.rmtree(run.work, ignore_errors=True)
        return self.measurement

    def _run_jobs(self, weights: Path) -> None:
        with self._reference(weights) as reference:
            self._run_ranks(weights, reference)
            self._judge(weights, reference)

    def _record_tensors(self, weights: Path) -> None:
        with self._reference(weights) as reference:
            self._run_ranks(weights, reference)

    def _run_twin(self, twin: "CellRun", weights: Path) -> TwinFolders:
        twin.work.mkdir(parents=True)
        try:
            twin._record_tensors(weights)
        except JobFailed as failure:
            twin._record(failure, twin.cell.runnable)
        for result in (each for each in twin.measurement.results.values() if not each.status.measured):
            reason = f"{result.reason} (on {twin.cell.backend.name}, which the cell is held against)"
            self._record(JobFailed(result.status, reason, twin.measurement.failed_log), (IDENTICAL,))
        return TwinFolders(
            ranks=twin.work / "ranks",
            reloaded=twin.work / "reloaded",
            sync=sync_folders(twin.work),
            reload=twin.cell.reloads[0] if twin.cell.saves_and_reloads else None,
        )

    def _launch(self, name: str, job: BaseJob, site: Site, num_ranks: int | None = None) -> None:
        prefix = "" if name == "ranks" else f"{name}-"
        logs = [f"{prefix}rank{rank}.log" for rank in range(num_ranks)] if num_ranks else [f"{name}.log"]
        spec = self.work / f"{name}.json"
        self.seconds_left -= self.launcher.run(
            job, spec, site, [self.folder / log for log in logs], self.seconds_left
        )

    def _record(self, failure: JobFailed, checks: tuple[Check, ...]) -> None:
        # What was never recorded cannot be shown to be identical.
        checks = (*checks, *[IDENTICAL] * self.cell.wants(IDENTICAL))
        self.measurement.add(unmeasured(checks, failure.status, str(failure)))
        self.measurement.failed_log = self.measurement.failed_log or failure.log

    @contextmanager
    def _weights(self) -> Iterator[Path]:
        model, seed = self.cell.model, self.cell.seed
        if not (model.miniature or model.has_wrapped_names or model.whole_depth):
            assert model.folder
            yield model.folder
            return
        job = (
            MiniatureJob(folder=Path(), model=model, seed=seed)
            if model.miniature
            else RestateJob(folder=Path(), model=model)
        )

        def build(folder: Path) -> None:
            self._launch(job.kind, job.but(folder=folder), self.clean)

        reads_folder = model.trust_remote_code or not model.miniature
        files = fingerprint(model.folder) if model.folder and reads_folder else None
        arguments = model.config, files, model.miniature and seed, self._clean_versions()
        with self.cache.entry(job.kind, arguments, build) as folder:
            yield folder

    def _clean_versions(self) -> list[str | None]:
        versions = self.launcher.versions(self.clean)
        return [versions.get(package) for package in ("torch", "transformers")]

    @contextmanager
    def _reference(self, weights: Path) -> Iterator[Path]:
        def build(folder: Path) -> None:
            job = ReferenceJob(folder=folder, cell=self.cell, device=self.clean.device, weights=weights)
            self._launch("reference", job, self.clean)

        arguments = (
            reference_arguments(self.cell),
            contents_of(weights) if self.cell.model.miniature else None,
            self.clean.device,
            self.clean.device_name,
            self.clean.env,
            self._clean_versions(),
        )
        with self.cache.entry("reference", arguments, build) as folder:
            yield folder

    def _run_ranks(self, weights: Path, reference: Path) -> None:
        cell = self.cell
        job = RankJob(
            folder=self.work / "ranks",
            cell=cell,
            device=self.engine.device,
            weights=weights,
            batch=reference / "batch.json",
            clip=Clip.read(reference / "clip.json").threshold,
            checkpoint=self.work / "checkpoint",
            shares_gpus=self.engine.shares_gpus(cell.layout.num_ranks),
        )
        self.measurement.tf32 = FloorSettings.read(reference / "settings.json").tf32
        try:
            self._launch("ranks", job, self.engine, cell.layout.num_ranks)
        except JobFailed as failure:
            self._record(failure, self._unfinished_checks(failure))
            return
        self.measurement.read_reports(cell, job.folder, cell.runnable)
        if cell.saves_and_reloads:
            self._run_reload(job)
        if checks := tuple(check for check in cell.runnable if CHECK_SPECS[check].needs_sampler):
            try:
                if sampler := run_sync(job, self.site, self._launch):
                    self.measurement.read_reports(sampler.cell, sampler.folder, checks)
            except JobFailed as failure:
                self._record(failure, checks)

    def _unfinished_checks(self, failure: JobFailed) -> tuple[Check, ...]:
        cell = self.cell
        unfinished = tuple(
            check for check in cell.runnable if check != IDENTICAL and not self._is_recorded(check)
        )
        # Hooks, an export or a checkpoint count as tested only if the ranks finish and write their reports.
        is_unproven = cell.backend.hooks or cell.backend.export or cell.backend.checkpoint
        return (
            cell.runnable if is_unproven or failure.status is Status.TIMEOUT or not unfinished else unfinished
        )

    def _is_recorded(self, check: Check) -> bool:
        spec, ranks = CHECK_SPECS[check], range(self.cell.layout.num_ranks)
        phase = step_phase(self.cell.num_steps - 1) if spec.last_phase == EVERY_STEP else spec.last_phase
        if phase == TRAINED and self.cell.model.adapter:
            phase = MERGED
        return not (spec.reloads or spec.needs_sampler) and all(
            phase_file(self.work / "ranks", phase, rank).exists() for rank in ranks
        )

    def _run_reload(self, saved: RankJob) -> None:
        cell, reload = self.cell, self.cell.reloads[0]
        blind_model = cell.model if cell.model.trust_remote_code else cell.model.but(folder=None)
        job = saved.but(
            folder=self.work / "reloaded",
            cell=cell.but(model=blind_model, backend=cell.backend.but(checkpoint=None)),
            weights=saved.weights if cell.model.adapter else None,  # an adapter is saved without its base
            reload=reload,
            shares_gpus=self.engine.shares_gpus(reload.layout.num_ranks),
            clip=saved.clip if reload.restores_optimizer else cell.recipe.fresh_clip,
        )
        try:
            self._launch("reload", job, self.engine, reload.layout.num_ranks)
        except JobFailed as failure:
            # The backend chose this layout, so the user may never have asked for it.
            reason = f"{failure} (while reloading into {reload.layout.name}; reload_layout= picks another)"
            checks = tuple(check for check in cell.runnable if CHECK_SPECS[check].reloads)
            self._record(JobFailed(failure.status, reason, failure.log), checks)

    @property
    def _unjudged(self) -> tuple[Check, ...]:
        return tuple(check for check in self.cell.runnable if check not in self.measurement.results)

    def _judge(self, weights: Path, reference: Path) -> None:
        twin = self._run_twin(self.twin, weights) if self.twin and IDENTICAL in self._unjudged else None
        if not (checks := self._unjudged):
            return
        cell, spec = self.cell.but(checks=checks), spec_of(self.cell.backend)
        job = JudgeJob(
            folder=self.work,
            cell=cell,
            device=self.clean.device,
            weights=weights,
            reference=reference,
            ranks=self.work / "ranks",
            reloaded=self.work / "reloaded",
            reload=cell.reloads[0] if cell.saves_and_reloads else None,
            twin=twin,
            dump=self.folder / "dump",
            sync=sync_folders(self.work),
            can_lower_clip=spec.runs_itself or bool(spec.clip_option and cell.recipe.clip),
        )
        self._launch("judge", job, self.clean)
        self.measurement.add_verdicts(Verdicts.read(self.work / "verdicts.json"))
