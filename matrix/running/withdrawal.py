"""Takes an earlier run's verdict out of a folder, before a new command can be refused or killed.

A command calls this before its slow imports, so only the standard library is imported here.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from matrix.running.locks import claim
from matrix.running.ownership import CSV, PLAN, WITHDRAWN_CSV, WITHDRAWN_PLAN, holds_a_run, own_reports
from runners.errors import UsageError

_ONLY_PRINTS = re.compile(r"-h|--help|(-c|--cfg)(=.*)?|\+*dry_run\s*=\s*(?i:true)")
_VARIABLE = re.compile(r"\$\{oc\.env:(\w+)\}")


def withdraw_typed_out(arguments: Sequence[str]) -> None:
    """Withdraws the verdict in the `out` of a command line that nothing has checked yet."""
    out = typed_out(arguments)
    if not out or any(map(_ONLY_PRINTS.fullmatch, arguments)):
        return
    # The command itself reports a folder that is busy or cannot be written.
    with suppress(UsageError, OSError):
        if holds_a_run(out):
            with claim(out):
                withdraw(out)


def withdraw_merged_out(arguments: Sequence[str]) -> None:
    """The same for a merge. A run's own results stay valid, so only a merge's are withdrawn."""
    out = typed_out(arguments)
    if not out or "-h" in arguments or "--help" in arguments:
        return
    pairs = zip(["", *arguments], arguments, strict=False)
    merged_folders = (_path(word) for before, word in pairs if before not in ("--out", "--baseline"))
    with suppress(UsageError, OSError):
        if holds_a_run(out):
            if out in merged_folders:
                with claim(out):
                    withdraw_reports(out)
            elif _plan_data(out).get("is_merged"):
                with claim(out):
                    withdraw(out)


def withdraw(out: Path) -> None:
    """Gives the plan a new id, under which no earlier result counts, and removes the reports.

    The results stay, for `resume`. Until a run starts to replace them, so does their plan, for `baseline`.
    """
    if not holds_a_run(out):
        return
    if plan := _plan_data(out):
        draft = out / f".{PLAN}.{uuid.uuid4().hex[:8]}"
        if not ((out / WITHDRAWN_PLAN).exists() or (out / WITHDRAWN_CSV).exists()):
            shutil.copyfile(out / PLAN, draft)
            draft.replace(out / WITHDRAWN_PLAN)
        draft.write_text(json.dumps({**plan, "run_id": uuid.uuid4().hex}, indent=1))
        draft.replace(out / PLAN)
    withdraw_reports(out)


def withdraw_reports(out: Path) -> None:
    """Removes the reports. The CSV stays under a hidden name, as the baseline for after a killed run."""
    for report in own_reports(out):
        if report.name == CSV:
            report.replace(out / WITHDRAWN_CSV)
        else:
            report.unlink()


def typed_out(arguments: Sequence[str]) -> Path | None:
    """The last `out` of a command line, also where it has dashes that it should not have."""
    typed = None
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        key, equals, value = (part.strip() for part in word.partition("="))
        if key.lstrip("+-") == "out" and (equals or key.startswith("-")):
            typed = value if equals else following
    return _path(typed) if typed and typed != "null" else None


def _path(typed: str) -> Path:
    filled = _VARIABLE.sub(lambda match: os.environ.get(match[1], match[0]), typed.strip("'\""))
    return Path(os.path.realpath(os.path.expanduser(filled)))


def _plan_data(out: Path) -> dict[str, Any]:
    """The plan as plain data. It is empty if the plan is damaged, and no merge can read it then."""
    try:
        return json.loads((out / PLAN).read_bytes())
    except ValueError:
        return {}
