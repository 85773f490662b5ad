"""`python -m matrix.calibrate`: runs correct cells over many seeds, and derives limits from their ratios."""

import argparse
import math
import sys
from collections.abc import Sequence

import pandas
import yaml

from matrix.config.paths import hide_working_folder
from matrix.running.interrupts import exit_code_of

MARGIN = 1.5  # a new limit is this many times the largest ratio seen
# A ratio of more than this many times its limit is a fault, not rounding, and must not set a new limit.
FAULT_ABOVE = 3
# Fewer cells than this would miss the tail that a limit has to cover.
ENOUGH_CELLS, ENOUGH_OF_A_PRECISION = 80, 20


def main(arguments: Sequence[str]) -> int:
    from matrix.cli import execute
    from matrix.running.out import read_plan, read_result

    parser = argparse.ArgumentParser("python -m matrix.calibrate", description=__doc__.partition(": ")[2])
    parser.add_argument("--seeds", type=int, default=3, help="how many (default: 3)")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--sweep", default="calibration", help="a sweep of correct cells")
    options, overrides = parser.parse_known_args(arguments)
    seeds = f"seed=range({options.first_seed},{options.first_seed + options.seeds})"
    if not (outcome := execute(["-m", f"+sweep={options.sweep}", seeds, *overrides])):
        return 0
    report, plan = outcome.report, read_plan(outcome.out)
    ratios = pandas.DataFrame(
        (
            result.id,
            check.check,
            result.axes.dtype,
            _precision(result.cell),
            rule,
            ratio,
            result.cell["limits"][rule],
        )
        for result in (read_result(outcome.out, cell, plan.run_id) for cell in plan.cells if cell.selected)
        for check in result.checks
        if not check.foreseen
        for rule, ratio in check.ratios.items()
    )
    if ratios.empty or report.interrupted:
        return report.exit_code
    ratios.columns = ["cell", "check", "dtype", "precision", "rule", "ratio", "limit"]
    print(f"\n{spread(ratios).to_markdown(index=False, floatfmt='.2f')}\n")
    print(f"Alarms: {len(report.failing)} in {len(report.ran)} cells.")
    if cleared := sum(bool(check.first_ratio) for _, check in report.rows()):
        print(f"Near misses that more runs of the floor cleared: {cleared}. Their first ratios count here.")
    if not (ratios.ratio <= FAULT_ABOVE * ratios.limit).all():
        print(
            f"No limits were written: a ratio is over {FAULT_ABOVE} times its limit. Find that fault first."
        )
        return 1
    path = outcome.out / "limits.yaml"
    limits: dict[str, object] = {**derive_limits(ratios)}
    if shortfall := find_shortfall(ratios):
        print(
            f"These limits are not marked as calibrated: {shortfall}. Run the whole sweep, or more --seeds."
        )
    else:
        device = "cpu" if report.ran[0].device == "cpu" else report.ran[0].device_name
        limits = {"calibrated_on": device, **limits}
    path.write_text(yaml.safe_dump(limits, sort_keys=False))
    print(f"Limits: {path}. To use them, put that file in the folder that --config-dir names.")
    return report.exit_code


def _precision(cell: dict) -> str:
    return "fp32" if cell["dtype"]["num_bytes"] == 4 else "half"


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
    if (count := trained.cell.nunique()) < ENOUGH_CELLS:
        return f"`step` was measured in {count} cells, and it takes {ENOUGH_CELLS}"
    for precision in ("fp32", "half"):
        if (count := trained[trained.precision == precision].cell.nunique()) < ENOUGH_OF_A_PRECISION:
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
    hide_working_folder()
    sys.exit(exit_code_of(lambda: main(sys.argv[1:])))
