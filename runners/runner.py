"""Takes a cell to its result on this machine: what fits, where it runs, and which failures were foreseen."""

import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runners import sizing
from runners.cache import Cache, own_code_digest
from runners.cell import TRAINING_CHECKS, Cell, Check, Device
from runners.faults import applies, foreseen, weigh
from runners.launch.devices import Demand, Machine, Pool
from runners.launch.launcher import JobFailed, Launcher, Site
from runners.measure import CellRun, Measurement, clean_site, engine_site, reference_arguments
from runners.models.files import fingerprint
from runners.records import digest
from runners.redaction import redact
from runners.result import CellResult, Status, unmeasured

_LOG_TAIL_LINES = 30
_GIB = 1 << 30


@dataclass(frozen=True)
class Runner:
    launcher: Launcher
    cache: Cache
    machine: Machine
    pool: Pool
    device: Device
    timeout: float | None
    max_cpu_ranks: int

    @property
    def _site(self) -> Site:
        has_gpu = self.device == "cuda" and self.machine.gpus
        return Site(self.device, self.machine.gpus[0].name if has_gpu else self.machine.cpu_name)

    def warm_up(self, cell: Cell) -> None:
        self.launcher.warm_up(clean_site([cell.model.traits.model_type], self._site))
        self.launcher.warm_up(engine_site(cell, self._site))

    def versions(self, cell: Cell) -> dict[str, str]:
        return self.launcher.versions(engine_site(cell, self._site))

    def stamp(self, cell: Cell) -> str:
        """Equal stamps mean equal config, weights, versions, device and code of ours."""
        checkpoint = fingerprint(cell.backend.checkpoint) if cell.backend.checkpoint else None
        versions = self.versions(cell), self.launcher.versions(clean_site([], self._site))
        site = self._site.device, self._site.device_name
        return digest(cell, reference_arguments(cell), checkpoint, versions, site, own_code_digest())

    def run(self, cell: Cell, folder: Path) -> CellResult:
        measurement = Measurement()
        for check, reason in cell.unsupported.items():
            measurement.add(unmeasured([check], Status.UNSUPPORTED, reason))
        result = CellResult(
            id=cell.id, axes=cell.axes, checks=(), miniature=cell.model.miniature, cell=_as_data(cell)
        )
        if cell.runnable:
            result = result.but(device=self.device, device_name=self._site.device_name)
            try:
                result = result.but(versions=self.versions(cell), stamp=self.stamp(cell))
                result = result.but(seconds=self._run_what_fits(cell, folder, result.versions, measurement))
            except JobFailed as failure:
                measurement.add(unmeasured(cell.runnable, failure.status, str(failure)))
                measurement.failed_log = failure.log
        checks = [measurement.results[check] for check in cell.checks]
        return result.but(
            checks=tuple(check.but(reason=redact(check.reason, cell.backend.env)) for check in checks),
            engine=measurement.engine,
            code=measurement.code,
            notes=measurement.notes,
            dtype_cost=measurement.dtype_cost,
            log_tail=redact(_tail(measurement.failed_log or folder / "rank0.log"), cell.backend.env),
        )

    def _run_what_fits(
        self, cell: Cell, folder: Path, versions: Mapping[str, str], measurement: Measurement
    ) -> float:
        cell, skipped = self._fit(cell, folder, versions)
        for check, reason in skipped.items():
            measurement.add(unmeasured([check], Status.SKIP, reason))
        if not cell.runnable:
            return 0.0
        demand = self._demand(cell)
        with self.pool.lend(demand, self.launcher.raise_if_stopped) as gpus:
            start = time.monotonic()
            site = replace(
                self._site,
                gpus=gpus,
                num_threads=self._num_threads(cell),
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
                lambda control: self._measure(control, folder / "way-round", site).results,
            )
        for check, reason in cell.expected_failures.items():
            if check in measured.results:
                measured.results[check] = foreseen(measured.results[check], reason)
        measured.add(measurement.results.values())
        vars(measurement).update(vars(measured))
        return time.monotonic() - start

    def _measure(self, cell: Cell, folder: Path, site: Site) -> Measurement:
        timeout = self.timeout or sizing.default_timeout(cell)
        return CellRun(cell, folder, self.launcher, self.cache, site, timeout).measure()

    def _fit(self, cell: Cell, folder: Path, versions: Mapping[str, str]) -> tuple[Cell, dict[Check, str]]:
        """The cell without the checks that this machine cannot run, and why it cannot."""
        if missing := [package for package in cell.backend.packages if package not in versions]:
            return cell.but(checks=()), dict.fromkeys(cell.runnable, f"{missing[0]} is not installed")
        if cell.backend.rules == "megatron_te" and self.device == "cpu":
            return cell.but(checks=()), dict.fromkeys(cell.runnable, "Transformer Engine needs a GPU")
        skipped: dict[Check, str] = {}
        fitting = [reload for reload in cell.reloads if not self._lacks_ranks(reload.layout.num_ranks)]
        cell = cell.but(reloads=tuple(fitting[:1]) or cell.reloads)
        for costliest in (("reload",), TRAINING_CHECKS, cell.checks):
            if not cell.runnable or not (reason := self._shortage(cell, folder)):
                break
            skipped |= {check: reason for check in cell.runnable if check in costliest}
            cell = cell.but(checks=tuple(check for check in cell.checks if check not in skipped))
        return cell, skipped

    def _lacks_ranks(self, num_ranks: int) -> str | None:
        num_gpus = len(self.machine.gpus) * self.machine.num_nodes
        if self.device == "cuda" and num_ranks > num_gpus:
            needed = "1 GPU" if num_ranks == 1 else f"{num_ranks} GPUs"
            owner = "this machine" if self.machine.num_nodes == 1 else "this job"
            return f"needs {needed}, and {owner} has {num_gpus}; device=cpu runs it on the CPU"
        if self.device == "cpu" and num_ranks > self.max_cpu_ranks * self.machine.num_nodes:
            return f"needs {num_ranks} ranks on the CPU, and max_cpu_ranks={self.max_cpu_ranks}"
        return None

    def _shortage(self, cell: Cell, folder: Path) -> str | None:
        demand = self._demand(cell)
        if reason := self._lacks_ranks(_most_ranks(cell)):
            return reason
        needs = {
            "memory": (demand.memory, self.machine.memory),
            "disk": (sizing.disk_bytes(cell), shutil.disk_usage(folder).free),
        }
        if self.device == "cuda":
            on_one_gpu = max(
                sizing.reference_bytes(cell), sizing.all_ranks_bytes(cell) // cell.layout.num_ranks
            )
            needs["memory on a GPU"] = on_one_gpu, min(gpu.memory for gpu in self.machine.gpus)
        for what, (needed, free) in needs.items():
            if needed > free:
                return f"needs about {needed / _GIB:.1f} GiB of {what}, and {free / _GIB:.1f} GiB is free"
        return None

    def _demand(self, cell: Cell) -> Demand:
        on_cpu = self.device == "cpu"
        memory = (
            max(sizing.reference_bytes(cell), sizing.all_ranks_bytes(cell))
            if on_cpu
            else sizing.reference_bytes(cell) // 2
        )
        num_cores = min(max(cell.layout.num_ranks, self._num_threads(cell)), self.machine.num_cores)
        return Demand(num_cores, memory, 0 if on_cpu else min(_most_ranks(cell), len(self.machine.gpus)))

    def _num_threads(self, cell: Cell) -> int:
        """Threads only slow a miniature down."""
        return min(self.machine.num_cores, 1 + cell.model.traits.num_parameters // 50_000_000)


def _most_ranks(cell: Cell) -> int:
    return max(cell.layout.num_ranks, cell.reloads[0].layout.num_ranks if cell.wants("reload") else 0)


def _as_data(cell: Cell) -> dict[str, Any]:
    env = {name: redact(value, cell.backend.env) for name, value in cell.backend.env.items()}
    return cell.but(backend=cell.backend.but(env=env)).model_dump(mode="json")


def _tail(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 6000))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-_LOG_TAIL_LINES:])
    except OSError:
        return ""
