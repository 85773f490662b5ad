"""Runs a cell in a private folder, and lets only what is blanked through to its folder in `out`."""

import json
import shutil
from pathlib import Path

from matrix.planning.planner import Task
from matrix.running.ownership import clear_cell
from runners.cell import Cell
from runners.execute.runner import Runner
from runners.privacy.private import keep, keyed_digest, private_folder
from runners.privacy.published.dependencies import are_unchanged, store_dependencies
from runners.privacy.published.logs import copying_logs
from runners.privacy.published.results import shown_config, shown_result
from runners.privacy.published.specs import store_spec
from runners.privacy.redactor import Redactor, redactor_of
from runners.provenance.inventory import DEPENDENCIES, Dependencies
from runners.result import CellResult

_CPU_LIMITS = "The limits were calibrated on a CPU. `python -m matrix.calibrate` sets them for this GPU."


def run_cell(runner: Runner, task: Task, folder: Path) -> CellResult:
    cell = task.cell
    redactor = redactor_of(cell)
    clear_cell(folder)
    folder.mkdir(parents=True, exist_ok=True)
    # A cell with nothing to run starts no job, and so writes nothing.
    result = _run_jobs(runner, cell, folder, redactor) if cell.runnable else runner.run(cell, folder)
    notes = [*task.notes, *result.notes]
    if result.device.startswith("cuda") and task.calibrated_on == "cpu":
        notes.append(_CPU_LIMITS)
    return shown_result(result.but(notes=tuple(notes)), cell, redactor)


def is_unchanged(runner: Runner, cell: Cell, earlier: CellResult, folder: Path) -> bool:
    """Whether the cell, and all that its jobs read, are as they were for the result in `folder`."""
    return earlier.stamp == keyed_digest(runner.stamp(cell)) and are_unchanged(
        folder / DEPENDENCIES, redactor_of(cell), runner.launcher.inventory
    )


def _run_jobs(runner: Runner, cell: Cell, folder: Path, redactor: Redactor) -> CellResult:
    with private_folder() as private:
        try:
            with copying_logs(private, folder, redactor):
                result = runner.run(cell, private)
        finally:
            if cell.dump:
                _store_dump(private, folder, redactor)
        if (private / DEPENDENCIES).exists():
            store_dependencies(Dependencies.read(private / DEPENDENCIES), redactor, folder / DEPENDENCIES)
    return result


def _store_dump(private: Path, folder: Path, redactor: Redactor) -> None:
    """Moves the dump of the cell and of each other try to `out`. The jobs' files stay private."""
    for inner in list(private.glob("*/")):
        if inner.name == "dump":
            shutil.move(inner, folder / "dump")
        elif inner.name == "work":
            keep(inner, folder / "work")
            for spec in inner.glob("*.json"):
                if "kind" in json.loads(spec.read_bytes()):
                    store_spec(spec, folder / "work", lambda data: shown_config(data, redactor))
        elif inner.is_dir():
            (folder / inner.name).mkdir(exist_ok=True)
            _store_dump(inner, folder / inner.name, redactor)
