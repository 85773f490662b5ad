"""`python -m matrix.calibrate`: runs correct cells over many seeds, and derives limits from their ratios."""

import argparse
import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from matrix.config.files.paths import hide_working_folder
from matrix.running.interrupts import exit_code_of
from matrix.running.ownership import holds_a_run, not_ours
from matrix.running.withdrawal import withdraw_typed_out

if __name__ == "__main__":
    hide_working_folder()
    withdraw_typed_out(sys.argv[1:])  # before the slow imports, during which it may be killed

import pandas
import yaml

from matrix.cli import execute
from matrix.config.command_line.argv import parse_command_line
from matrix.config.command_line.compose import compose_requests
from matrix.running.out import read_plan, read_result
from reports.report import Report
from runners.base.records import write_atomically
from runners.cell import Dtype
from runners.privacy.secrets.declared import as_setting
from runners.result import Status

LIMITS = "limits.yaml"
MARGIN = 1.5  # a new limit is this many times the largest ratio seen
# A ratio of more than this many times its limit is a fault, not rounding, and must not set a new limit.
FAULT_ABOVE = 3
# Fewer cells than this would miss the tail that a limit has to cover.
ENOUGH_CELLS = 80
ENOUGH_OF_A_PRECISION = 20
_COLUMNS = ["cell", "check", "dtype", "precision", "rule", "ratio", "limit"]


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m matrix.calibrate", description=__doc__.partition(": ")[2])
    parser.add_argument("--seeds", type=int, default=3, help="how many (default: 3)")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--sweep", default="calibration", help="a sweep of correct cells")
    options, overrides = parser.parse_known_args(arguments)
    seeds = f"seed=range({options.first_seed},{options.first_seed + options.seeds})"
    command = ["-m", f"+sweep={options.sweep}", seeds, *overrides]
    settings = compose_requests(parse_command_line(command))[0].settings
    if settings.out and not settings.dry_run:
        _require_own_limits(settings.out.expanduser())
    outcome = execute(command)
    if not outcome:
        return 0
    report = outcome.report
    ratios = read_ratios(outcome.out)
    if ratios.empty:
        return report.exit_code
    print_summary([report], ratios)
    if not (ratios.ratio <= FAULT_ABOVE * ratios.limit).all():
        print(
            f"No limits were written: a ratio is over {FAULT_ABOVE} times its limit. Find that fault first."
        )
        return 1
    path = outcome.out / LIMITS
    limits: dict[str, object] = {**derive_limits(ratios)}
    shortfall = "the run was interrupted" if report.interrupted else find_shortfall(ratios)
    if shortfall:
        print(
            f"These limits are not marked as calibrated: {shortfall}. Run the whole sweep, or more --seeds."
        )
    else:
        device = "cpu" if report.ran[0].device == "cpu" else report.ran[0].device_name
        limits = {"calibrated_on": device, **limits}
    write_atomically(path, yaml.safe_dump(limits, sort_keys=False))
    print(
        f"Limits: {as_setting(str(path))}. To use them, put that file in the folder that --config-dir names."
    )
    return report.exit_code


def print_summary(reports: Sequence[Report], ratios: pandas.DataFrame) -> None:
    print(f"\n{spread(ratios).to_markdown(index=False, floatfmt='.2f')}\n")
    num_alarms = sum(cell.status is not Status.MISSING for report in reports for cell, _ in report.failing)
    print(f"Alarms: {num_alarms} in {sum(len(report.ran) for report in reports)} cells.")
    if cleared := sum(bool(check.first_ratio) for report in reports for _, check in report.rows()):
        print(f"Near misses that more runs of the floor cleared: {cleared}. Their first ratios count here.")


def _require_own_limits(out: Path) -> None:
    """Refuses to replace limits, unless a multirun left them and nobody has reformatted them since."""
    path = out / LIMITS
    if not os.path.lexists(path):
        return
    try:
        text = path.read_text()
        is_as_written = text == yaml.safe_dump(yaml.safe_load(text), sort_keys=False)
    except (OSError, ValueError, yaml.YAMLError):
        is_as_written = False
    if not (is_as_written and holds_a_run(out) and (out / "hydra").is_dir()):
        raise not_ours(path)


def read_ratios(out: Path) -> pandas.DataFrame:
    return pandas.DataFrame(_ratios(out), columns=_COLUMNS)


def _ratios(out: Path) -> Iterator[tuple[object, ...]]:
    """A row of `_COLUMNS` for each ratio in the run that no known fault accounts for."""
    plan = read_plan(out)
    for result in (read_result(out, cell, plan.run_id) for cell in plan.cells if cell.selected):
        for check in (check for check in result.checks if not check.foreseen):
            for rule, ratio in check.ratios.items():
                precision = Dtype(**result.cell["dtype"]).precision
                limit = result.cell["limits"][rule]
                yield result.id, check.check, result.axes.dtype, precision, rule, ratio, limit


def spread(ratios: pandas.DataFrame) -> pandas.DataFrame:
    """For each check and limit: the median, 99th percentile and largest ratio in each dtype."""

    def summary(values: pandas.Series) -> str:
        return " / ".join(f"{value:.2f}" for value in values.quantile([0.5, 0.99, 1.0]))

    table = ratios.pivot_table(
        "ratio", ["check", "rule"], "dtype", aggfunc=summary, fill_value="", sort=False
    )
    return table.rename(columns="{} (median / 99% / max)".format).reset_index()


def find_shortfall(ratios: pandas.DataFrame) -> str | None:
    """Why too few cells were measured to call the limits calibrated, or None.

    Only cells that measured `step` count, since those have been held to every limit that applies to them.
    """
    trained = ratios[ratios.check == "step"]
    if trained.cell.nunique() < ENOUGH_CELLS:
        return f"`step` was measured in {trained.cell.nunique()} cells, and it takes {ENOUGH_CELLS}"
    for precision in ("fp32", "half"):
        count = trained[trained.precision == precision].cell.nunique()
        if count < ENOUGH_OF_A_PRECISION:
            return f"`step` was measured in {count} {precision} cells, and it takes {ENOUGH_OF_A_PRECISION}"
    return None


def derive_limits(ratios: pandas.DataFrame) -> dict[str, dict[str, float]]:
    """New limits, never below the current ones: pretrained weights are noisier than these miniatures."""
    limits: dict[str, dict[str, float]] = {}
    for (precision, rule), group in ratios.groupby(["precision", "rule"]):
        needed = math.ceil(MARGIN * group.ratio.max())
        limits.setdefault(precision, {})[rule] = float(max(needed, group.limit.max()))
    return limits


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: main(sys.argv[1:])))
