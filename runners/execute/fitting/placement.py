"""What a cell needs of this machine, and which of its checks cannot be given that."""

import errno
import os
import shutil
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from runners.backends.spec import spec_of
from runners.cell import TRAINING_CHECKS, Cell, Check, Device
from runners.declared.check_specs import CHECK_SPECS
from runners.declared.phases import TRAINED
from runners.declared.runs import SAMPLER
from runners.execute.fitting import sizing
from runners.launch.machine.devices import Machine
from runners.launch.machine.pool import Demand
from runners.obstacles import Unjudged, reworded
from runners.result import SHARED_GPU

_GIB = 1 << 30
_FULL_DISK_BYTES = 64 << 20
_RELOADING_CHECKS = tuple(name for name, spec in CHECK_SPECS.items() if spec.reloads)
_UPDATING_CHECKS = tuple(name for name, spec in CHECK_SPECS.items() if TRAINED in spec.records)


@dataclass(frozen=True)
class Placement:
    machine: Machine
    device: Device
    max_cpu_ranks: int
    ranks_per_gpu: int | None  # None: as many as fit

    def fit(self, cell: Cell, folder: Path) -> tuple[Cell, dict[Check, str]]:
        """The cell without the checks that this machine cannot run, and why it cannot.

        A lack of memory or disk is `Unjudged`, since the cell was meant for a machine of this kind.
        """
        cell = self.with_one_reload(cell)
        skipped: dict[Check, str] = {}
        syncing = cell.checks_that_need(SAMPLER)
        if (
            syncing
            and (reason := self._shortage(cell, folder))
            and not self._shortage(cell.without(syncing), folder)
        ):
            return cell.without(syncing), dict.fromkeys(syncing, reason)
        for costliest in (_RELOADING_CHECKS, _UPDATING_CHECKS, TRAINING_CHECKS, cell.checks):
            if not cell.runnable or not (reason := self._shortage(cell, folder)):
                break
            if lost := [check for check in cell.runnable if check in costliest]:
                skipped |= dict.fromkeys(lost, reworded(reason, reason + self._depth_that_fits(cell, folder)))
            cell = cell.without(skipped)
        return cell, skipped

    def device_label(self, cell: Cell) -> str:
        shares_gpus = self._ranks_on_a_gpu(_most_ranks(self.with_one_reload(cell))) > 1
        return SHARED_GPU if shares_gpus else self.device

    def demand(self, cell: Cell) -> Demand:
        num_cores = min(max(cell.layout.num_ranks, self.num_threads(cell)), self.machine.num_cores)
        has_threads = self.num_threads(cell) > 1
        if self.device == "cpu":
            memory = max(sizing.reference_bytes(cell), sizing.all_ranks_bytes(cell))
            return Demand(num_cores, memory, 0, has_threads=has_threads)
        ranks_here = -(-_most_ranks(cell) // self.machine.num_nodes)
        memory = sizing.reference_bytes(cell) // 2 + ranks_here * sizing.CUDA_PROCESS_BYTES
        num_gpus = min(_most_ranks(cell), len(self.machine.gpus))
        return Demand(num_cores, memory, num_gpus, self._gpu_share(cell), has_threads)

    def num_threads(self, cell: Cell) -> int:
        """One more thread for every 50 million parameters, since extra threads slow a miniature down."""
        return min(self.machine.num_cores, 1 + cell.model.traits.num_parameters // 50_000_000)

    def with_one_reload(self, cell: Cell) -> Cell:
        """Keeps the first reload layout that the machine can run.

        If each of the cell's ranks has its own GPU, a layout that also needs no sharing is preferred, so that
        the whole cell stays on NCCL.
        """
        fitting = [reload for reload in cell.reloads if not self._lacks_ranks(reload.layout.num_ranks)]
        if self._ranks_on_a_gpu(cell.layout.num_ranks) == 1:
            fitting.sort(key=lambda reload: self._ranks_on_a_gpu(reload.layout.num_ranks) > 1)
        return cell.but(reloads=tuple(fitting[:1]) or cell.reloads)

    @property
    def _num_gpus(self) -> int:
        return len(self.machine.gpus) * self.machine.num_nodes if self.device == "cuda" else 0

    def _ranks_on_a_gpu(self, num_ranks: int) -> int:
        return -(-num_ranks // self._num_gpus) if self._num_gpus else 0

    def _lacks_ranks(self, num_ranks: int) -> str | None:
        if self.device == "cpu":
            if num_ranks > self.max_cpu_ranks * self.machine.num_nodes:
                return f"needs {num_ranks} ranks on the CPU, and max_cpu_ranks={self.max_cpu_ranks}"
            return None
        needed = -(-num_ranks // (self.ranks_per_gpu or num_ranks))
        if needed <= self._num_gpus:
            return None
        gpus = "1 GPU" if needed == 1 else f"{needed} GPUs at ranks_per_gpu={self.ranks_per_gpu}"
        owner = "this machine" if self.machine.num_nodes == 1 else "this job"
        return f"needs {gpus}, and {owner} has {self._num_gpus}; device=cpu runs it on the CPU"

    def _shortage(self, cell: Cell, folder: Path) -> str | None:
        if reason := self._lacks_ranks(_most_ranks(cell)):
            return reason
        for server in _owning_gpus(cell):
            if self.device == "cuda" and server.layout.num_ranks > len(self.machine.gpus):
                needs_gpus = f"{server.backend.name} needs a GPU for each of {server.layout.num_ranks} ranks"
                return f"{needs_gpus}, and this machine has {len(self.machine.gpus)}"
        needs = {
            "memory": (self.demand(cell).memory, self.machine.memory),
            "disk": (sizing.disk_bytes(cell), _free_disk(folder)),
        }
        if self.device == "cuda":
            needs["memory on a GPU"] = self._gpu_bytes(cell), self._smallest_gpu
        for what, (needed, free) in needs.items():
            if needed > free:
                is_engines = sizing.all_ranks_bytes(cell) > sizing.reference_bytes(cell)
                who = "" if what == "disk" else "the engine " if is_engines else "the reference "
                return Unjudged(
                    f"{who}needs about {needed / _GIB:.1f} GiB of {what}, and {free / _GIB:.1f} GiB is free"
                )
        return None

    def _depth_that_fits(self, cell: Cell, folder: Path) -> str:
        depths = range(cell.model.traits.num_layers - 1, cell.layout.pp * cell.layout.vp - 1, -1)
        fitting = (depth for depth in depths if not self._shortage(sizing.at_depth(cell, depth), folder))
        return f"; depth={depth} would fit" if (depth := next(fitting, None)) else ""

    @property
    def _smallest_gpu(self) -> int:
        return min(gpu.memory for gpu in self.machine.gpus)

    def _gpu_bytes(self, cell: Cell) -> int:
        """The peak on the fullest GPU. The reference ends before the ranks start, so the larger counts."""
        ranks = max(
            sizing.launch_bytes(launched)
            // launched.layout.num_ranks
            * self._ranks_on_a_gpu(launched.layout.num_ranks)
            for launched in sizing.launches(cell)
        )
        contexts = self._ranks_on_a_gpu(_most_ranks(cell)) * sizing.CUDA_PROCESS_BYTES
        return max(sizing.reference_bytes(cell), ranks) + contexts

    def _gpu_share(self, cell: Cell) -> Fraction:
        """The part of each of its GPUs that the cell reserves.

        Only miniatures run side by side. For real weights, the estimate of memory is too rough for that.
        """
        # An NCCL kernel spins until the other ranks' kernels have run, so it should not have to take turns on
        # a GPU with another cell.
        runs_nccl = any(1 < num_ranks <= self._num_gpus for num_ranks in _ranks_of_jobs(cell))
        if runs_nccl or _owning_gpus(cell) or not cell.model.miniature:
            return Fraction(1)
        by_ranks = Fraction(self._ranks_on_a_gpu(_most_ranks(cell)), self.ranks_per_gpu or 1 << 30)
        return max(by_ranks, Fraction(self._gpu_bytes(cell), self._smallest_gpu))


def _free_disk(folder: Path) -> int:
    """A full disk ends the run, since no cell that is left could even write its result."""
    if (free := shutil.disk_usage(folder).free) < _FULL_DISK_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))
    return free


def _owning_gpus(cell: Cell) -> list[Cell]:
    return [launched for launched in sizing.launches(cell) if spec_of(launched.backend).owns_its_gpus]


def _ranks_of_jobs(cell: Cell) -> list[int]:
    return [launched.layout.num_ranks for launched in sizing.launches(cell)]


def _most_ranks(cell: Cell) -> int:
    return max(_ranks_of_jobs(cell))
