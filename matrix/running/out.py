"""The results folder: its plan, and the results that reports are made from."""

import json
import tempfile
import time
from pathlib import Path

from matrix.running.ownership import PLAN, WITHDRAWN_PLAN, clear_multiruns, holds_a_run, require_ours
from matrix.running.withdrawal import withdraw
from reports.baseline import Baseline
from runners.base.records import Record
from runners.errors import UsageError
from runners.result import FORMAT_VERSION, Axes, CellResult, Status, unmeasured


class PlannedCell(Record):
    id: str
    axes: Axes
    checks: tuple[str, ...]
    miniature: bool
    rerun: str
    selected: bool  # false: it belongs to a shard that runs elsewhere


class RunPlan(Record):
    """`plan.json`: every cell of a run. One with no result is reported as `missing`."""

    format_version: int = FORMAT_VERSION
    run_id: str
    title: str
    cells: tuple[PlannedCell, ...]
    named_checks: tuple[str, ...]
    require_all: bool
    baseline: Baseline | None = None
    is_merged: bool = False  # it only copies other folders, so another merge may replace it


def new_folder() -> Path:
    Path("outputs").mkdir(exist_ok=True)
    made = tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d_%H-%M-%S_"), dir="outputs")
    folder = Path("outputs", Path(made).name)
    folder.chmod(folder.parent.stat().st_mode)
    return folder


def begin_run(out: Path, plan: RunPlan) -> None:
    """Writes the plan into a claimed folder, and withdraws any earlier run there."""
    require_ours(out, (cell.id for cell in plan.cells))
    if holds_a_run(out):
        withdraw(out)
        clear_multiruns(out)
    plan.write(out / PLAN)
    (out / WITHDRAWN_PLAN).unlink(missing_ok=True)


def cell_folder(out: Path, cell_id: str) -> Path:
    return out.joinpath("cells", cell_id)


def read_last_plan(out: Path) -> RunPlan:
    """The plan of the results that the folder holds, though a later command may have withdrawn them."""
    return read_plan(out, WITHDRAWN_PLAN if (out / WITHDRAWN_PLAN).is_file() else PLAN)


def read_plan(out: Path, name: str = PLAN) -> RunPlan:
    path = out / name
    if not path.is_file():
        raise UsageError(f"{out} is not the folder of a run: it has no plan.json.")
    try:
        plan = RunPlan.read(path)
    except ValueError:
        raise UsageError(f"{path} {_why_unreadable(path)}.") from None
    if any(Path(cell.id).name != cell.id or cell.id.startswith(".") for cell in plan.cells):
        raise UsageError(f"{path} is damaged: a cell's id is not a plain name.")
    return plan


def read_result(
    out: Path, planned: PlannedCell, run_id: str, record: type[CellResult] = CellResult
) -> CellResult:
    """The cell's result of that run, or `missing` rows that say why there is none."""
    path = cell_folder(out, planned.id) / "result.json"
    reason = "no result came back; resume=true runs what is missing"
    try:
        result = record.read(path)
        if result.run_id == run_id:
            if result.id != planned.id or tuple(check.check for check in result.checks) != planned.checks:
                raise ValueError("it is another cell's")
            return result
    except FileNotFoundError:
        pass
    except (OSError, ValueError):
        reason = f"its result.json {_why_unreadable(path)}"
    checks = tuple(unmeasured(planned.checks, Status.MISSING, reason))
    return CellResult(
        id=planned.id, axes=planned.axes, checks=checks, miniature=planned.miniature, rerun=planned.rerun
    )


def has_verdicts(out: Path, cell_id: str, run_id: str) -> bool:
    """Whether that run has finished the cell. An error does not count: the job's end may have caused it."""
    try:
        result = CellResult.read(cell_folder(out, cell_id) / "result.json")
    except (OSError, ValueError):
        return False
    is_cut_short = any(check.status in (Status.ERROR, Status.TIMEOUT) for check in result.checks)
    return result.run_id == run_id and not is_cut_short


def _why_unreadable(path: Path) -> str:
    try:
        if json.loads(path.read_bytes())["format_version"] > FORMAT_VERSION:
            return "was written by a newer release; upgrade to read it"
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return "is damaged; resume=true writes it again"
