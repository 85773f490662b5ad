"""`python -m matrix.merge`: rebuilds the reports from the result folders of one or more runs."""

import argparse
import shutil
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path

from matrix.config.files.paths import hide_working_folder
from matrix.running.interrupts import exit_code_of
from matrix.running.withdrawal import withdraw_merged_out, withdraw_reports

if __name__ == "__main__":
    hide_working_folder()
    withdraw_merged_out(sys.argv[1:])  # before the slow imports, during which it may be killed

from matrix.running.earlier_run import read_baseline
from matrix.running.locks import claim
from matrix.running.out import PlannedCell, RunPlan, begin_run, cell_folder, read_plan, read_result
from matrix.running.ownership import PLAN, WITHDRAWN_PLAN, clear_cell, require_ours
from matrix.running.publish import publish
from runners.errors import UsageError
from runners.provenance.inventory import DEPENDENCIES
from runners.result import SEVERITY, CellResult, Status, worst


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m matrix.merge", description=__doc__.partition(": ")[2])
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="may be one of the others")
    parser.add_argument("--baseline", type=Path, help="an earlier run's folder or parity.csv")
    options = parser.parse_args(arguments)
    out = options.out.expanduser()
    plans = {folder.resolve(): read_plan(folder) for folder in options.folders}
    require_ours(out)
    if (out / PLAN).exists() and out.resolve() not in plans and not read_plan(out).is_merged:
        raise UsageError(f"{out} holds another run. Name it among the folders too, or choose another --out.")
    plan = _joined(plans, out.resolve())
    if options.baseline:
        plan = plan.but(baseline=read_baseline(options.baseline))
    with claim(out):
        # The plan goes first, so that a merge that is killed leaves `missing` rows and no older merge's.
        if out.resolve() in plans:
            withdraw_reports(out)
            plan.write(out / PLAN)
        else:
            begin_run(out, plan)
        if list(plans) != [out.resolve()]:
            for cell in plan.cells:
                _collect(cell, plans, out, plan.run_id)
        return publish(out, plan).exit_code


def _joined(plans: dict[Path, RunPlan], out: Path) -> RunPlan:
    """One plan with every cell that any run planned, so that a shard that never came back is missing."""
    cells: dict[str, PlannedCell] = {}
    for folder, plan in plans.items():
        for cell in plan.cells:
            if cells.setdefault(cell.id, cell.but(selected=True)).checks != cell.checks:
                raise UsageError(
                    f"{folder} and an earlier folder ran other checks on {cell.id}. Merge them apart."
                )
    return RunPlan(
        run_id=plans[out].run_id if out in plans else uuid.uuid4().hex,
        title=", ".join(dict.fromkeys(plan.title for plan in plans.values() if plan.title)),
        cells=tuple(cells.values()),
        named_checks=tuple(dict.fromkeys(check for plan in plans.values() for check in plan.named_checks)),
        require_all=any(plan.require_all for plan in plans.values()),
        baseline=next((plan.baseline for plan in plans.values() if plan.baseline), None),
        is_merged=out not in plans or plans[out].is_merged,
    )


def _collect(cell: PlannedCell, plans: dict[Path, RunPlan], out: Path, run_id: str) -> None:
    found = {folder: read_result(folder, cell, plan.run_id) for folder, plan in plans.items()}
    folder = min(found, key=lambda folder: _precedence(found[folder]))
    source = cell_folder(folder, cell.id)
    target = cell_folder(out.resolve(), cell.id)
    if source == target:
        return
    (out / WITHDRAWN_PLAN).unlink(missing_ok=True)
    clear_cell(target)
    target.mkdir(parents=True, exist_ok=True)
    for file in (*source.glob("*.log"), *source.glob(DEPENDENCIES)):
        shutil.copyfile(file, target / file.name)
    found[folder].but(run_id=run_id).write(target / "result.json")


def _precedence(result: CellResult) -> tuple[int, ...]:
    """Sorts two results of one cell, the worse verdict first: a second try must not hide a failure."""
    is_damaged = "result.json" in result.checks[0].reason
    if result.status is Status.MISSING:
        return (1, not is_damaged)
    # An unjudged check is no failure to hide, so a run that has judged it may stand.
    statuses = [Status.SKIP if check.status is Status.UNJUDGED else check.status for check in result.checks]
    num_measured = sum(status.measured for status in statuses)
    return (0, SEVERITY[worst(statuses)], -num_measured, result.status is not Status.UNJUDGED)


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: main(sys.argv[1:])))
