"""Tells what matrix wrote in a results folder from what it did not. Nothing else is replaced or deleted.

A file is known by how it opens, since an artifact store drops hidden files, and with them any marker.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from runners.errors import UsageError

PLAN = "plan.json"
CSV = "parity.csv"
WITHDRAWN_PLAN = ".withdrawn-plan"
WITHDRAWN_CSV = ".withdrawn"
_PLAN = rb'\{\s*"format_version":\s*\d+,\s*"run_id":'
_RESULT = rb'\{\s*"format_version":\s*\d+,\s*"id":'
_CSV = rb"cell,model,dtype,layout,backend,input,"
_REPORTS = {
    CSV: _CSV,
    "parity.md": rb"# Parity( of .*)?: (PASS|FAIL|NO VERDICT|INTERRUPTED)",
    "junit.xml": rb'<\?xml version="1.0" encoding="utf-8"\?>\r?\n<testsuites name=.* tests="\d+" '
    rb'failures="\d+" errors="\d+"( skipped="\d+")?>\r?\n(<testsuite name="[^"]*" time=|</testsuites>)',
    "parity.html": rb"(?s)<!doctype html>.*default-src 'none'.*<title>Parity",
}
_OPENINGS = {PLAN: _PLAN, WITHDRAWN_PLAN: _PLAN, WITHDRAWN_CSV: _CSV, **_REPORTS}
_CELL_FILE = re.compile(
    r"(result|dependencies)\.json|(\w+-)?rank\d+\.log|\w+-nodes\.log"
    r"|(miniature|restate|reference|handover|replay|judge)\.log"
)
_OTHER_TRY = re.compile(r"against|deterministic|lower_scale|stronger_step\d*|workaround_\w+")
_OPENING_BYTES = 4096


def opens_with(path: Path, pattern: bytes) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(pattern, file.read(_OPENING_BYTES)))


def holds_a_run(out: Path) -> bool:
    """Whether the folder has a plan of ours. A damaged one is known by the results beside it."""
    if opens_with(out / PLAN, _PLAN):
        return True
    try:
        plan = json.loads((out / PLAN).read_bytes())
    except OSError:
        return False
    except ValueError:
        return any(opens_with(result, _RESULT) for result in out.glob("cells/*/result.json"))
    return isinstance(plan, dict) and plan.keys() >= {"format_version", "run_id", "named_checks"}


def own_reports(out: Path) -> list[Path]:
    """The reports that matrix wrote, in a folder that holds a run."""
    return [out / name for name, opening in _REPORTS.items() if opens_with(out / name, opening)]


def require_ours(out: Path, cell_ids: Iterable[str] = ()) -> None:
    """Refuses a folder in which a run of these cells would replace something that it did not write."""
    if os.path.lexists(out) and not out.is_dir():
        raise UsageError(f"{out} is not a folder. Choose another for the results.")
    is_run = holds_a_run(out)
    for name, opening in _OPENINGS.items():
        if os.path.lexists(out / name) and not (is_run and (name == PLAN or opens_with(out / name, opening))):
            raise not_ours(out / name)
    if is_run or not (out / "cells").exists():
        return
    for cell_id in cell_ids:
        folder = out / "cells" / cell_id
        if any(folder.glob("*")) and not opens_with(folder / "result.json", _RESULT):
            raise not_ours(folder)


def not_ours(path: Path) -> UsageError:
    return UsageError(
        f"{path} is not from an earlier run in that folder, and would be overwritten. "
        "Move it, or choose another folder for the results."
    )


def clear_cell(folder: Path) -> None:
    """Deletes what a run wrote in a cell's folder, and the folder too if that was all."""
    if not folder.is_dir():
        return
    for path in folder.iterdir():
        if path.is_symlink():
            continue
        if path.is_file() and _CELL_FILE.fullmatch(path.name):
            path.unlink()
        elif _OTHER_TRY.fullmatch(path.name):
            clear_cell(path)
        elif path.name in ("work", "dump"):
            shutil.rmtree(path, ignore_errors=True)
    _remove_if_empty(folder)


def clear_multiruns(out: Path) -> None:
    """Deletes the launchers' files of the earlier runs in a folder that holds one."""
    for folder in out.glob("hydra/*/"):
        if re.fullmatch(r"[0-9a-f]{32}", folder.name):
            shutil.rmtree(folder, ignore_errors=True)


def clear_run(out: Path) -> None:
    """Deletes a run, and its folder too if that was all."""
    if not holds_a_run(out):
        return
    for folder in out.glob("cells/*/"):
        clear_cell(folder)
    _remove_if_empty(out / "cells")
    hidden = [path for path in out.iterdir() if re.fullmatch(r"\.(jobs\.)?lock|\.stop-\w{32}", path.name)]
    for path in (*own_reports(out), *hidden, out / WITHDRAWN_CSV, out / WITHDRAWN_PLAN, out / PLAN):
        path.unlink(missing_ok=True)
    _remove_if_empty(out)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
