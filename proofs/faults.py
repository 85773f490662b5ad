"""`python -m proofs.faults [key=value ...]`: runs every planted fault, and prints what caught it."""

import contextlib
import fnmatch
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pandas
import yaml

import matrix
from matrix.config.catalog import Catalog
from matrix.config.yaml_file import load_yaml
from proofs.catalog import FAULTS, Fault

CONF = Path(__file__).parent / "conf"
DTYPES = ("fp32", "bf16")
_CHECKS = "checks=[weights,layers,logits,loss,grads,step]"
_FILES = Catalog([CONF])


def run_faults(faults: Sequence[Fault], folder: Path, *overrides: str) -> pandas.DataFrame:
    cells = [
        {axis: getattr(fault, axis) for axis in ("backend", "model", "layout", "input")} for fault in faults
    ]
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
        return f"{found[0]} at `{found[1]}`" if found[1] else f"{found[0]}, the batch's scalar"
    return "missed" if set(rows.status) <= {"pass", "xfail", "unsupported"} else "not run"


def _usual_rules(scratch: Path, overrides: Sequence[str]) -> dict[str, tuple[bool, ...]]:
    from proofs.usual_rules import save_default_model, usual_verdicts  # torch is slow to load

    for name in {fault.model for fault in FAULTS}:
        save_default_model(load_yaml(_FILES.file("model", name))["config"], scratch / name)
    faults = [fault._replace(model=str(scratch / fault.model)) for fault in FAULTS]
    rows = run_faults(faults, scratch / "default", "checks=[logits]", "dump=true", *overrides)
    cells = rows.attrs["out"] / "cells"
    return {
        row.backend: usual_verdicts(Path(row.model), cells / row.cell, row.layout)
        for row in rows[rows.status.isin(["pass", "fail"])].itertuples()
    }


def main(overrides: Sequence[str]) -> int:
    with tempfile.TemporaryDirectory(prefix="matrix-") as scratch:
        rows = run_faults(
            FAULTS, Path(scratch, "revealing"), _CHECKS, f"dtype={','.join(DTYPES)}", *overrides
        )
        passes = _usual_rules(Path(scratch), overrides)
    table, num_right, num_run = [], 0, 0
    for fault in FAULTS:
        by_dtype = [rows[(rows.backend == fault.backend) & (rows.dtype == dtype)] for dtype in DTYPES]
        num_right += any(is_right(fault, first_failure(each)) for each in by_dtype)
        num_run += any((each.status != "skip").all() for each in by_dtype)
        usual = ["missed" if passed else "caught" for passed in passes.get(fault.backend, ())] or [
            "not run"
        ] * 2
        name = load_yaml(_FILES.file("backend", fault.backend))["description"]
        table.append([name, f"{fault.model} {fault.layout}", *map(_describe, by_dtype), *usual])
    frame = pandas.DataFrame(table, columns=["Fault", "Cell", *DTYPES, "allclose", "cosine"])
    print(frame.to_markdown(index=False))
    print(
        f"\nmatrix named {num_right} of {num_run} at the right place. "
        f"allclose caught {(frame.allclose == 'caught').sum()}, "
        f"and the cosine {(frame.cosine == 'caught').sum()}."
    )
    return 0 if 0 < num_right == num_run else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
