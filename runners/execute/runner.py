"""Takes a cell to its result on this machine: what fits, where it runs, and what became of it."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement

from runners.backends.spec import spec_of
from runners.base.records import digest
from runners.cell import Cell, Check, Device
from runners.declared.check_specs import CHECK_SPECS
from runners.declared.kernels import kernel_packages
from runners.execute.attempt import Attempt, Bench
from runners.execute.caching.cache import Cache, own_code_digest
from runners.execute.conclusion import concluded, left_out, tail_of
from runners.execute.fitting.placement import Placement
from runners.execute.flow import other_backends
from runners.execute.measurement import Measurement
from runners.execute.retries.second_tries import measure_with_retries
from runners.execute.sites import clean_site, engine_site, reference_site
from runners.execute.stages import survey
from runners.execute.stages.inputs import files_of
from runners.jobs.survey import Survey
from runners.launch.launcher import JobFailed, Launcher
from runners.launch.machine.devices import Machine
from runners.launch.machine.pool import Pool
from runners.launch.site import Site
from runners.models.checkpoint.files import fingerprint
from runners.provenance.inventory import DEPENDENCIES
from runners.provenance.reads import collecting, joined
from runners.result import CellResult, Status, unmeasured


@dataclass(frozen=True)
class Runner:
    launcher: Launcher
    cache: Cache
    placement: Placement
    pool: Pool
    timeout: float | None

    @property
    def machine(self) -> Machine:
        return self.placement.machine

    @property
    def device(self) -> Device:
        return self.placement.device

    @property
    def _site(self) -> Site:
        has_gpu = self.device == "cuda" and self.machine.gpus
        return Site(self.device, self.machine.gpus[0].name if has_gpu else self.machine.cpu_name)

    def warm_up(self, cell: Cell) -> None:
        self.launcher.warm_up(reference_site(cell, self._site))
        self.launcher.warm_up(engine_site(cell, self._site))

    def versions(self, cell: Cell) -> dict[str, str]:
        versions = dict(self.launcher.versions(engine_site(cell, self._site)))
        for backend in filter(None, (cell.backend, cell.sampler)):
            versions |= spec_of(backend).own_versions(backend)
        return versions

    def stamp(self, cell: Cell) -> str:
        """A digest of the config, weights, versions, device and our own code, which `resume` compares."""
        checkpoint = fingerprint(cell.backend.checkpoint) if cell.backend.checkpoint else None
        sites = engine_site(cell, self._site), clean_site([], self._site)
        versions = [(self.launcher.versions(site), self.launcher.installation(site)) for site in sites]
        device = self.placement.device_label(cell), self._site.device_name
        twin = None
        if cell.twin:
            with suppress(JobFailed):
                twin = self.stamp(cell.twin)
        installed = versions, self.versions(cell)
        return digest(cell, files_of(cell.model), checkpoint, installed, device, twin, own_code_digest())

    def run(self, cell: Cell, folder: Path) -> CellResult:
        """Runs the cell, and records what its jobs read."""
        with collecting() as parts:
            result = self._run(cell, folder)
        if not parts:
            return result
        # They have a file of their own because they are larger than a result, and no report needs them.
        dependencies = self.launcher.inventory.record(joined(parts).outside(folder, self.cache.root))
        dependencies.write(folder / DEPENDENCIES)
        files = dependencies.reads.files
        return result.but(code={file: mark for file, mark in files.items() if file.endswith(".py")})

    def _run(self, cell: Cell, folder: Path) -> CellResult:
        result = CellResult(id=cell.id, axes=cell.axes, checks=(), miniature=cell.model.miniature)
        measurement, skipped = Measurement(), []
        if cell.runnable:
            result = result.but(device=self.device, device_name=self._site.device_name)
            try:
                result = result.but(versions=self.versions(cell), stamp=self.stamp(cell))
                fitted, reasons = self._fit(cell, folder, result.versions)
                skipped = left_out(reasons, others_run=bool(fitted.runnable))
                if fitted.runnable:
                    result = result.but(device=self.placement.device_label(fitted))
                    measurement, seconds = self._measure(fitted, folder, result.versions)
                    result = result.but(seconds=seconds)
            except JobFailed as failure:
                measurement.add([*skipped, *unmeasured(cell.runnable, failure.status, str(failure))])
                measurement.failed_log = failure.log
        measurement.add(skipped)
        return concluded(result, cell, measurement, folder)

    def survey(self, cell: Cell, folder: Path, aim: survey.Aim) -> survey.Surveyed:
        try:
            if reason := self._why_absent(cell, self.versions(cell)):
                raise JobFailed(Status.SKIP, reason)
            with self._bench(cell) as bench, Attempt(cell, folder, bench) as attempt:
                found, failure = survey.run(attempt, aim)
        except JobFailed as error:
            found, failure = Survey(), error
        log = failure.log if isinstance(failure, JobFailed) else None
        return survey.Surveyed(survey=found, failure=str(failure), log_tail=tail_of(log) if log else "")

    @contextmanager
    def _bench(self, cell: Cell) -> Iterator[Bench]:
        """Waits for the cell's share of the machine."""
        with self.pool.lend(self.placement.demand(cell), self.launcher.raise_if_stopped) as gpus:
            site = replace(
                self._site,
                gpus=tuple(gpu.selector for gpu in gpus),
                num_threads=self.placement.num_threads(cell),
                num_nodes=self.machine.num_nodes,
                ranks_on_a_node=len(self.machine.gpus) if self.device == "cuda" else self.machine.num_cores,
            )
            yield Bench(self.launcher, self.cache, self.placement, site, self.timeout)

    def _measure(self, cell: Cell, folder: Path, versions: Mapping[str, str]) -> tuple[Measurement, float]:
        """Also returns the seconds that it took, once it had its share of the machine."""
        with self._bench(cell) as bench:
            start = time.monotonic()
            measurement = measure_with_retries(cell, folder, bench, versions)
        cold = self.launcher.cold_modules(engine_site(cell, bench.site))
        if cold:
            note = f"Importing {cold[0]} initialises CUDA, so the ranks of {cell.backend.name} start cold."
            measurement.notes += (note,)
        return measurement, time.monotonic() - start

    def _fit(self, cell: Cell, folder: Path, versions: Mapping[str, str]) -> tuple[Cell, dict[Check, str]]:
        """The cell without the checks that this machine cannot run, and why it cannot."""
        if reason := self._why_absent(cell, versions):
            return cell.but(checks=()), dict.fromkeys(cell.runnable, reason)
        reasons: dict[Check, str] = {}
        for run, other in other_backends(cell).items():
            with suppress(JobFailed):  # that run fails in the same way, which costs only its own checks
                if reason := self._why_absent(other, self.versions(other)):
                    reasons |= dict.fromkeys(cell.checks_that_need(run), reason)
        cell, too_large = self.placement.fit(cell.without(reasons), folder)
        reasons |= too_large
        if reasons:
            # A pass of such a check would speak for tensors that were never computed.
            comparing_all = [check for check in cell.runnable if CHECK_SPECS[check].compares_all]
            reasons |= dict.fromkeys(comparing_all, next(iter(reasons.values())))
        return cell.without(reasons), reasons

    def _why_absent(self, cell: Cell, versions: Mapping[str, str]) -> str | None:
        backend, spec = cell.backend, spec_of(cell.backend)
        if self.device == "cuda" and (reason := spec.obstacle_on_gpus(cell)):
            return f"{reason}; device=cpu runs it on the CPU"
        if spec.needs_gpu and self.device == "cpu":
            return f"{backend.name} needs a GPU"
        for package in backend.packages:
            needed = Requirement(package)
            if needed.name not in versions or not needed.specifier.contains(versions[needed.name], True):
                is_built = needed.name not in versions and kernel_packages([package]) and not backend.python
                return f"{package} is not installed" + ("; `make kernels` installs it" if is_built else "")
        return spec.why_absent(backend)
