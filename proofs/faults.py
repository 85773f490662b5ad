"""`python -m proofs.faults [--quick] [key=value ...]`: runs the planted faults, and says what caught each."""

import argparse
import contextlib
import fnmatch
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas
import yaml

from matrix.cli import Outcome, execute
from matrix.config.catalog import Catalog
from matrix.config.files.yaml_file import load_yaml
from matrix.running.interrupts import exit_code_of, interruptible
from proofs.catalog import FAULTS, Fault
from reports.formats.table import to_frame
from runners.launch.environment import HIDDEN_FROM_THE_TRUTH

CONF = Path(__file__).parent / "conf"
DTYPES = ("fp32", "bf16")
_CHECKS = "weights", "layers", "logits", "loss", "grads", "step"
_FILES = Catalog([CONF])


def cell_of(fault: Fault) -> dict[str, Any]:
    """Its checks are all those that must pass before its own, and any later ones but the slow `reload`."""
    axes = {axis: getattr(fault, axis) for axis in ("backend", "model", "layout", "input")}
    return {**axes, "dtype": list(DTYPES), "checks": list(dict.fromkeys([*_CHECKS, fault.check]))}


def quick_cell_of(fault: Fault) -> dict[str, Any]:
    """In one dtype, and with no check after its own."""
    cell = cell_of(fault)
    checks = cell["checks"][: cell["checks"].index(fault.check) + 1]
    return cell | {"dtype": "bf16" if fault.only_in_16_bits else "fp32", "checks": checks}


def run_cells(cells: Sequence[dict[str, Any]], folder: Path, overrides: Sequence[str]) -> Outcome:
    (folder / "sweep").mkdir(parents=True)
    (folder / "sweep" / "planted.yaml").write_text(yaml.safe_dump({"include": cells}))
    folders = "--config-dir", str(CONF), "--config-dir", str(folder)
    with contextlib.redirect_stdout(sys.stderr):
        outcome = execute([*folders, "+sweep=planted", *overrides])
    if not outcome:  # a dry run
        sys.exit(0)
    return outcome


def first_failure(rows: pandas.DataFrame) -> tuple[str, str] | None:
    failed = rows[rows.status == "fail"]
    return None if failed.empty else (failed.check.iloc[0], failed["where"].iloc[0])


def is_right(fault: Fault, found: tuple[str, str] | None) -> bool:
    return found is not None and found[0] == fault.check and fnmatch.fnmatchcase(found[1], fault.where)


def _has_run(rows: pandas.DataFrame) -> bool:
    """Not if the run was cut short, or if this machine's packages cannot run or judge the cell."""
    return not rows.status.isin(["skip", "missing", "unjudged", "unsupported"]).all()


def _describe(rows: pandas.DataFrame) -> str:
    if found := first_failure(rows):
        return f"{found[0]} at `{found[1]}`" if found[1] else found[0]
    if not _has_run(rows):
        return "not run"
    unmeasured = rows[~rows.status.isin(["pass", "xfail", "unsupported"])]
    return "missed" if unmeasured.empty else unmeasured.status.iloc[0]


def _usual_rules(scratch: Path, overrides: Sequence[str]) -> dict[str, tuple[bool, ...]]:
    """Whether each of the two common tests passes each fault."""
    sys.modules.update(dict.fromkeys(HIDDEN_FROM_THE_TRUTH.split()))
    from proofs.usual_rules import save_default_model, usual_verdicts  # torch is slow to load

    for name in {fault.model for fault in FAULTS}:
        save_default_model(load_yaml(_FILES.file("model", name))["config"], scratch / name)
    cells = [
        cell_of(fault) | {"model": str(scratch / fault.model), "dtype": "fp32", "checks": ["logits"]}
        for fault in FAULTS
    ]
    outcome = run_cells(cells, scratch / "default", [*overrides, "dump=true", f"out={scratch / 'dumps'}"])
    if outcome.report.interrupted:
        raise KeyboardInterrupt
    rows = to_frame(outcome.report.results)
    return {
        row.backend: usual_verdicts(Path(row.model), outcome.out / "cells" / row.cell, row.layout)
        for row in rows[rows.status.isin(["pass", "fail"])].itertuples()
    }


def _print_table(faults: Sequence[Fault], rows: pandas.DataFrame, usual: dict[str, tuple[bool, ...]]) -> bool:
    """Returns whether every fault that ran was named at the right place."""
    table, num_right, num_run = [], 0, 0
    named, present = Counter[str](), Counter[str]()
    for fault in faults:
        by_dtype = {dtype: rows[(rows.backend == fault.backend) & (rows.dtype == dtype)] for dtype in DTYPES}
        if fault.only_in_16_bits and not first_failure(by_dtype["fp32"]):
            del by_dtype["fp32"]
        ran = [dtype for dtype in by_dtype if _has_run(by_dtype[dtype])]
        right = [dtype for dtype in ran if is_right(fault, first_failure(by_dtype[dtype]))]
        present.update(ran)
        named.update(right)
        num_right, num_run = num_right + bool(right), num_run + bool(ran)
        line = {
            "Fault": load_yaml(_FILES.file("backend", fault.backend))["description"],
            "Cell": f"{fault.model} {fault.layout}",
            **{dtype: _describe(by_dtype[dtype]) if dtype in by_dtype else "no fault" for dtype in DTYPES},
        }
        for rule, passed in zip(("allclose", "cosine"), usual.get(fault.backend, ()), strict=False):
            line[rule] = "missed" if passed else "caught"
        table.append(line)
    print(pandas.DataFrame(table).fillna("not run").to_markdown(index=False))
    counts = ", and ".join(f"{named[dtype]} of {present[dtype]} in {dtype}" for dtype in DTYPES)
    print(f"\nmatrix named {num_right} of {num_run} at the right place: {counts}.")
    if num_run < len(faults):
        print(f"{len(faults) - num_run} more did not run here. The run's own report, above, says why.")
    if usual:
        allclose, cosine = (passes.count(False) for passes in zip(*usual.values(), strict=True))
        print(f"allclose caught {allclose}, and the cosine {cosine}.")
    return 0 < num_right == num_run


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m proofs.faults", description=__doc__.partition(": ")[2])
    parser.add_argument("--quick", action="store_true", help="one dtype for each, and no common tests")
    options, words = parser.parse_known_args(arguments)
    overrides = [word for word in words if not word.startswith("out=")]
    faults, usual = FAULTS, {}
    cells = [cell_of(fault) for fault in faults]
    if options.quick:
        faults = [fault for fault in FAULTS if fault.input != "long"]  # that one takes a minute on a CPU
        cells = [quick_cell_of(fault) for fault in faults]
        overrides = ["steps=2", "reload_layout=single", *overrides]
    with interruptible(), tempfile.TemporaryDirectory(prefix="matrix-") as scratch:
        out = next((word for word in words if word.startswith("out=")), f"out={scratch}/out")
        report = run_cells(cells, Path(scratch, "revealing"), [*overrides, out]).report
        is_interrupted = report.interrupted
        try:
            if not (options.quick or is_interrupted):
                usual = _usual_rules(Path(scratch), overrides)
        except KeyboardInterrupt:
            is_interrupted = True
        all_named = _print_table(faults, to_frame(report.results), usual)
    return 130 if is_interrupted else int(not all_named)


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: main(sys.argv[1:])))
