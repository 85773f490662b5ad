"""Takes a cell to its result on this machine: what fits, where it runs, and which failures were foreseen."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from runners.backends.spec import spec_of
from runners.base.records import digest
from runners.cell import Backend, Cell, Check, Device
from runners.declared.check_specs import CHECK_SPECS, IDENTICAL
from runners.execute.caching.cache import Cache, own_code_digest
from runners.execute.caching.reference_key import reference_arguments
from runners.execute.cell_run import CellRun
from runners.execute.fitting import sizing
from runners.execute.fitting.placement import Placement
from runners.execute.measurement import Measurement
from runners.execute.retries.known_faults import Results, applies, weigh, weigh_expected
from runners.execute.retries.loss_scale import scale_notes
from runners.execute.retries.second_tries import with_second_tries
from runners.execute.script_run import ScriptRun
from runners.execute.sites import clean_site, engine_site, reference_site
from runners.execute.stored import ready_to_store
from runners.launch.launcher import JobFailed, Launcher
from runners.launch.machine.devices import Machine
from runners.launch.machine.pool import Pool
from runners.launch.site import Site
from runners.models.checkpoint.files import fingerprint
from runners.obstacles import Unjudged, with_way_out
from runners.provenance.inventory import DEPENDENCIES
from runners.provenance.reads import collecting, joined
from runners.result import CellResult, CheckResult, Status, unmeasured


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
        return self.launcher.versions(engine_site(cell, self._site))

    def stamp(self, cell: Cell) -> str:
        """A digest of the config, weights, versions, device and our own code, which `resume` compares."""
        checkpoint = fingerprint(cell.backend.checkpoint) if cell.backend.checkpoint else None
        sites = engine_site(cell, self._site), clean_site([], self._site)
        versions = [(self.launcher.versions(site), self.launcher.installation(site)) for site in sites]
        site = self.placement.device_label(cell), self._site.device_name
        twin = None
        with suppress(JobFailed):
            twin = cell.twin and self.stamp(cell.twin)
        return digest(cell, reference_arguments(cell), checkpoint, versions, site, twin, own_code_digest())

    def run(self, cell: Cell, folder: Path) -> CellResult:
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
        measurement = Measurement()
        for check, reason in cell.unsupported.items():
            measurement.add(unmeasured([check], Status.UNSUPPORTED, reason))
        for check, reason in cell.unjudged.items():
            measurement.add(unmeasured([check], Status.UNJUDGED, reason))
        result = CellResult(id=cell.id, axes=cell.axes, checks=(), miniature=cell.model.miniature)
        if cell.runnable:
            result = result.but(device=self.device, device_name=self._site.device_name)
            try:
                result = result.but(versions=self.versions(cell), stamp=self.stamp(cell))
                fitted, skipped = self._fit(cell, folder, result.versions)
                for check, reason in skipped.items():
                    # A cell that lost some of its checks must not pass on the others.
                    is_unjudged = fitted.runnable or isinstance(reason, Unjudged)
                    status = Status.UNJUDGED if is_unjudged else Status.SKIP
                    measurement.add(unmeasured([check], status, str(reason)))
                if fitted.runnable:
                    result = result.but(device=self.placement.device_label(fitted))
                    result = result.but(
                        seconds=self._run_fitted(fitted, folder, result.versions, measurement)
                    )
            except JobFailed as failure:
                measurement.add(unmeasured(cell.runnable, failure.status, str(failure)))
                measurement.failed_log = failure.log
        result = result.but(
            checks=_with_ways_out(cell, [measurement.results[check] for check in cell.checks]),
            engine=measurement.engine,
            tf32=measurement.tf32,
            num_positions=measurement.num_positions,
            num_trained_positions=measurement.num_trained_positions,
            without_dropout=measurement.without_dropout,
            notes=measurement.notes,
            dtype_cost=measurement.dtype_cost,
        )
        return ready_to_store(result, cell, measurement.failed_log or folder / "rank0.log")

    def _run_fitted(
        self, cell: Cell, folder: Path, versions: Mapping[str, str], measurement: Measurement
    ) -> float:
        with self.pool.lend(self.placement.demand(cell), self.launcher.raise_if_stopped) as gpus:
            start = time.monotonic()
            site = replace(
                self._site,
                gpus=tuple(gpu.selector for gpu in gpus),
                num_threads=self.placement.num_threads(cell),
                num_nodes=self.machine.num_nodes,
                ranks_on_a_node=len(self.machine.gpus) if self.device == "cuda" else self.machine.num_cores,
            )
            measured = self._measure(cell, folder, site)
            faults = [
                fault for fault in cell.backend.known_faults if applies(fault, cell, self.device, versions)
            ]
            measured.results = weigh(
                cell,
                faults,
                measured.results,
                lambda control: self._measure_control(control, measured, folder, site),
            )
        for check, expected in cell.expected_failures.items():
            if check in measured.results:
                measured.results[check] = weigh_expected(measured.results[check], expected)
        measured.notes += scale_notes(cell, measured) + self._cold_start_notes(cell, site)
        measured.add(measurement.results.values())
        vars(measurement).update(vars(measured))
        return time.monotonic() - start

    def _measure_control(self, control: Cell, measured: Measurement, folder: Path, site: Site) -> Results:
        """A scale that was lowered stays so. `reload` alone shows no overflow: it has no state to save."""
        scale = min(control.dtype.loss_scale, measured.lowered_scale or math.inf)
        control = control.but(dtype=control.dtype.but(loss_scale=scale))
        logs = folder / f"workaround_{control.checks[0]}"
        # A check may run twice: without the faults that its file accepts, and then without any.
        again = self._measure(control, logs / "all" if logs.exists() else logs, site)
        measured.lowered_scale = again.lowered_scale or measured.lowered_scale
        # A pass has a reason only if it took a second try, which a note then explains.
        if any(result.status is Status.PASS and result.reason for result in again.results.values()):
            measured.notes += tuple(note for note in again.notes if note not in measured.notes)
        return again.results

    def _measure(self, cell: Cell, folder: Path, site: Site) -> Measurement:
        return with_second_tries(
            cell, self.device, folder, lambda one, place: self._measure_once(one, place, site)
        )

    def _measure_once(self, cell: Cell, folder: Path, site: Site) -> Measurement:
        run = self._cell_run(cell, folder, site)
        if cell.twin and cell.wants(IDENTICAL):
            # With the cell's own reload first, so that what follows it can be compared too.
            reloads = sorted(cell.twin.reloads, key=lambda each: each not in cell.reloads[:1])
            twin = self.placement.with_one_reload(cell.twin.but(checks=cell.runnable, reloads=tuple(reloads)))
            run.twin = self._cell_run(twin, folder / "against", site)
            if twin.backend.name == cell.backend.name:
                # Ranks that are forked from one parent share its hash seed, addresses and random state.
                run.twin.engine = replace(run.twin.engine, env={"MATRIX_SECOND_RUN": "1"})
        return run.measure()

    def _cell_run(self, cell: Cell, folder: Path, site: Site) -> CellRun:
        timeout = self.timeout or sizing.default_timeout(cell)
        run = ScriptRun if spec_of(cell.backend).runs_itself else CellRun
        return run(cell, folder, self.launcher, self.cache, site, timeout)

    def _fit(self, cell: Cell, folder: Path, versions: Mapping[str, str]) -> tuple[Cell, dict[Check, str]]:
        """The cell without the checks that this machine cannot run, and why it cannot."""
        if reason := self._why_absent(cell.backend, versions):
            return cell.but(checks=()), dict.fromkeys(cell.runnable, reason)
        skipped = {}
        if cell.sampler and (reason := self._why_absent(cell.sampler, self.versions(cell.sampler_cell))):
            skipped = {check: reason for check in cell.runnable if CHECK_SPECS[check].needs_sampler}
        if cell.twin and (reason := self._why_twin_absent(cell.twin)):
            skipped[IDENTICAL] = reason
        cell, more = self.placement.fit(
            cell.but(checks=tuple(c for c in cell.checks if c not in skipped)), folder
        )
        skipped |= more
        if skipped and cell.wants(IDENTICAL):
            # A pass would speak for tensors that were never computed.
            skipped[IDENTICAL] = next(iter(skipped.values()))
            cell = cell.but(checks=tuple(check for check in cell.checks if check != IDENTICAL))
        return cell, skipped

    def _why_twin_absent(self, twin: Cell) -> str | None:
        try:
            return self._why_absent(twin.backend, self.versions(twin))
        except JobFailed:
            return None  # its run fails in the same way, which costs only `identical`

    def _why_absent(self, backend: Backend, versions: Mapping[str, str]) -> str | None:
        if (spec := spec_of(backend)).needs_gpu and self.device == "cpu":
            return f"{backend.name} needs a GPU"
        if missing := [package for package in backend.packages if package not in versions]:
            return f"{missing[0]} is not installed"
        return spec.why_absent(backend)

    def _cold_start_notes(self, cell: Cell, site: Site) -> tuple[str, ...]:
        return tuple(
            f"Importing {module} initialises CUDA, so the ranks of {cell.backend.name} start cold."
            for module in self.launcher.cold_modules(engine_site(cell, site))[:1]
        )


def _with_ways_out(cell: Cell, results: list[CheckResult]) -> tuple[CheckResult, ...]:
    left_out = Status.UNJUDGED, Status.SKIP, Status.UNSUPPORTED
    judged = [result.check for result in results if result.status not in left_out]
    return tuple(
        result.but(reason=with_way_out(result.reason, result.check, judged, cell.axes))
        if result.status is Status.UNJUDGED
        else result
        for result in results
    )
