"""`python -m proofs.faults [key=value ...]`: runs every planted fault, and prints what caught it."""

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

import matrix
from matrix.config.catalog import Catalog
from matrix.config.yaml_file import load_yaml
from proofs.catalog import FAULTS, Fault

CONF = Path(__file__).parent / "conf"
DTYPES = ("fp32", "bf16")
_CHECKS = "weights", "layers", "logits", "loss", "grads", "step"
_FILES = Catalog([CONF])


def cell_of(fault: Fault) -> dict[str, Any]:
    """Its checks are all those that must pass before its own, and any later ones but the slow `reload`."""
    axes = {axis: getattr(fault, axis) for axis in ("backend", "model", "layout", "input")}
    return {**axes, "checks": list(dict.fromkeys([*_CHECKS, fault.check]))}


def run_cells(cells: Sequence[dict[str, Any]], folder: Path, *overrides: str) -> pandas.DataFrame:
    (folder / "sweep").mkdir(parents=True)
    (folder / "sweep" / "planted.yaml").write_text(yaml.safe_dump({"include": cells}))
    folders = "--config-dir", str(CONF), "--config-dir", str(folder)
    with contextlib.redirect_stdout(sys.stderr):
        return matrix.run([*folders, "+sweep=planted", f"out={folder / 'out'}", *overrides])


def first_failure(rows: pandas.DataFrame) -> tuple[str, str] | None:
    failed = rows[rows.status == "fail"]
    return None if failed.empty else (failed.check.iloc[0], failed["where"].iloc[0])


def is_right(fault: Fault, found: tuple[str, str] | None) -> bool:
    return found is not None and found[0] == fault.check and fnmatch.fnmatchcase(found[1], fault.where)


def _describe(rows: pandas.DataFrame) -> str:
    if found := first_failure(rows):
        return f"{found[0]} at `{found[1]}`" if found[1] else found[0]
    return "missed" if set(rows.status) <= {"pass", "xfail", "unsupported"} else "not run"


def _usual_rules(scratch: Path, overrides: Sequence[str]) -> dict[str, tuple[bool, ...]]:
    from proofs.usual_rules import save_default_model, usual_verdicts  # torch is slow to load

    for name in {fault.model for fault in FAULTS}:
        save_default_model(load_yaml(_FILES.file("model", name))["config"], scratch / name)
    cells = [cell_of(fault) | {"model": str(scratch / fault.model), "checks": ["logits"]} for fault in FAULTS]
    rows = run_cells(cells, scratch / "default", "dump=true", *overrides)
    folder = rows.attrs["out"] / "cells"
    return {
        row.backend: usual_verdicts(Path(row.model), folder / row.cell, row.layout)
        for row in rows[rows.status.isin(["pass", "fail"])].itertuples()
    }


def main(overrides: Sequence[str]) -> int:
    with tempfile.TemporaryDirectory(prefix="matrix-") as scratch:
        cells = [cell_of(fault) | {"dtype": list(DTYPES)} for fault in FAULTS]
        rows = run_cells(cells, Path(scratch, "revealing"), *overrides)
        passes = _usual_rules(Path(scratch), overrides)
    table, num_right, num_run = [], 0, 0
    named, present = Counter[str](), Counter[str]()
    for fault in FAULTS:
        by_dtype = {dtype: rows[(rows.backend == fault.backend) & (rows.dtype == dtype)] for dtype in DTYPES}
        shown = dict.fromkeys(DTYPES, "no fault")
        ran = [dtype for dtype in DTYPES if (by_dtype[dtype].status != "skip").all()]
        right = [dtype for dtype in ran if is_right(fault, first_failure(by_dtype[dtype]))]
        for dtype, each in by_dtype.items():
            if dtype != "fp32" or not fault.only_in_16_bits or first_failure(each):
                shown[dtype] = _describe(each)
                present[dtype] += dtype in ran
        named.update(right)
        num_right, num_run = num_right + bool(right), num_run + bool(ran)
        usual = ["missed" if passed else "caught" for passed in passes.get(fault.backend, ())]
        name = load_yaml(_FILES.file("backend", fault.backend))["description"]
        table.append([name, f"{fault.model} {fault.layout}", *shown.values(), *(usual or ["not run"] * 2)])
    frame = pandas.DataFrame(table, columns=["Fault", "Cell", *DTYPES, "allclose", "cosine"])
    print(frame.to_markdown(index=False))
    counts = ", and ".join(
        f"{named[dtype]} of the {present[dtype]} that exist in {dtype}" for dtype in DTYPES
    )
    print(
        f"\nmatrix named {num_right} of {num_run} at the right place: {counts}. "
        f"allclose caught {(frame.allclose == 'caught').sum()}, "
        f"and the cosine {(frame.cosine == 'caught').sum()}."
    )
    return 0 if 0 < num_right == num_run else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
